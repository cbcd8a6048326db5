# Finds nvcc and tries the tools before anything is compiled, so that a failure names its cause.

set(_without_cuda "PAGEDKV_CUDA=0 installs without the CUDA backend.")

# Sets CMAKE_CUDA_COMPILER, to a false value if there is none.
function(pagedkv_find_nvcc)
  if(CMAKE_CUDA_COMPILER)
    return()
  endif()
  foreach(variable CUDA_HOME CUDA_PATH)
    if(NOT "$ENV{${variable}}" STREQUAL "")
      find_program(CMAKE_CUDA_COMPILER nvcc PATHS "$ENV{${variable}}/bin" NO_DEFAULT_PATH)
      set(PAGEDKV_NVCC_SEARCH "in $ENV{${variable}}/bin (${variable})" PARENT_SCOPE)
      return()
    endif()
  endforeach()
  find_program(CMAKE_CUDA_COMPILER nvcc PATHS ENV PATH /usr/local/cuda/bin NO_DEFAULT_PATH)
  set(PAGEDKV_NVCC_SEARCH "on PATH or in /usr/local/cuda/bin" PARENT_SCOPE)
endfunction()

# The toolkit's version, like "12.4", and the architectures that it can compile.
function(pagedkv_describe_toolkit version known)
  execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --version OUTPUT_VARIABLE text ERROR_VARIABLE text)
  if(NOT text MATCHES "release ([0-9]+\\.[0-9]+)")
    message(FATAL_ERROR "pagedkv: ${CMAKE_CUDA_COMPILER} does not run. ${_without_cuda}\n${text}")
  elseif(CMAKE_MATCH_1 VERSION_LESS 11.7)
    message(FATAL_ERROR "pagedkv: ${CMAKE_CUDA_COMPILER} is CUDA ${CMAKE_MATCH_1}, and the kernels "
                        "need 11.7 or later. Set CUDA_HOME to a newer toolkit. ${_without_cuda}")
  endif()
  set(${version} ${CMAKE_MATCH_1} PARENT_SCOPE)

  execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --list-gpu-arch OUTPUT_VARIABLE text)
  string(REGEX MATCHALL "[0-9]+" numbers "${text}")
  list(TRANSFORM numbers REPLACE "([0-9])$" ".\\1")
  list(SORT numbers COMPARE NATURAL)
  set(${known} "${numbers}" PARENT_SCOPE)
endfunction()

# Gives nvcc and the host code one compiler, since their objects are linked together.
function(pagedkv_choose_compiler toolkit)
  if(NOT CMAKE_CXX_COMPILER)
    set(names $ENV{CUDAHOSTCXX} $ENV{CXX} g++)
    list(GET names 0 name)
    # CXX may be a launcher and a compiler, as in "ccache g++", or a compiler and its flags.
    separate_arguments(words UNIX_COMMAND "${name}")
    list(FILTER words EXCLUDE REGEX "^-|ccache$")
    list(GET words 0 name)
    find_program(CMAKE_CXX_COMPILER "${name}")
    if(NOT CMAKE_CXX_COMPILER)
      message(FATAL_ERROR "pagedkv: found no C++ compiler '${name}'. Install g++ 7 or later, or "
                          "set CXX to one. ${_without_cuda}")
    endif()
  endif()
  set(CMAKE_CUDA_HOST_COMPILER "${CMAKE_CXX_COMPILER}" PARENT_SCOPE)

  set(probe "${CMAKE_BINARY_DIR}/probe.cpp")
  file(WRITE "${probe}" "#include <optional>\nint main() { if constexpr (true) return 0; }\n")
  execute_process(COMMAND ${CMAKE_CXX_COMPILER} -std=c++17 -fsyntax-only "${probe}"
                  RESULT_VARIABLE failed OUTPUT_QUIET ERROR_VARIABLE text)
  if(failed)
    message(FATAL_ERROR "pagedkv: ${CMAKE_CXX_COMPILER} cannot compile C++17. Set CXX to g++ 7 or "
                        "later, or install a pagedkv wheel. ${_without_cuda}\n${text}")
  endif()
  execute_process(COMMAND ${CMAKE_CUDA_COMPILER} -ccbin ${CMAKE_CXX_COMPILER} -x cu -E "${probe}"
                  RESULT_VARIABLE failed OUTPUT_QUIET ERROR_VARIABLE text)
  if(failed)
    message(FATAL_ERROR "pagedkv: nvcc ${toolkit} does not work with ${CMAKE_CXX_COMPILER}. Set CXX "
                        "to a compiler that it supports (CUDA 11 takes g++ 7 to 11), or CUDA_HOME "
                        "to another toolkit. ${_without_cuda}\n${text}")
  endif()
endfunction()

# Asks the interpreter at every configuration and caches nothing, so that one build directory supports
# several Pythons and compiles only the module again.
function(pagedkv_describe_python flags suffix)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c "import pybind11, sysconfig; print(\
sysconfig.get_config_var('EXT_SUFFIX'), sysconfig.get_path('include'), pybind11.get_include(), \
sep=';', end='')"
    OUTPUT_VARIABLE answers COMMAND_ERROR_IS_FATAL ANY)
  list(POP_FRONT answers ending)
  list(GET answers 0 headers)
  if(NOT EXISTS "${headers}/Python.h")
    message(FATAL_ERROR "pagedkv: there is no Python.h in ${headers}. Install Python's headers "
                        "(python3-dev or python3-devel). ${_without_cuda}")
  endif()
  list(TRANSFORM answers PREPEND -isystem)
  # Python 3.8's headers include crypt.h, which conda keeps beside them and not with its compiler.
  set(${flags} "${answers};-idirafter${headers}/.." PARENT_SCOPE)
  set(${suffix} "${ending}" PARENT_SCOPE)
endfunction()
