"""Functions of Triton's language that older releases lack. In those releases they are None.

Those compilers resolve every name in a kernel, even in a branch that they do not compile.
"""

from typing import Any

import triton.language as tl
from triton.language.extra import cuda

inline_asm_elementwise: Any = getattr(tl, "inline_asm_elementwise", None)
interleave: Any = getattr(tl, "interleave", None)
gdc_launch_dependents: Any = getattr(cuda, "gdc_launch_dependents", None)
gdc_wait: Any = getattr(cuda, "gdc_wait", None)
