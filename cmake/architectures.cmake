# Turns an architecture list, as people write TORCH_CUDA_ARCH_LIST, into compile targets.
#
# A target is "8.0" (machine code), "8.6+PTX" (machine code and PTX), "9.0a" (machine code with
# Hopper's own instructions) or "9.0-PTX" (PTX alone). `known` lists what the toolkit can compile,
# oldest first, as in "7.5;8.0;8.6".

set(PAGEDKV_OLDEST_ARCHITECTURE 7.0)

# The names mean what they mean to torch.
set(_named_kepler+tesla 3.7)
set(_named_kepler 3.5+ptx)
set(_named_maxwell+tegra 5.3)
set(_named_maxwell 5.0 5.2+ptx)
set(_named_pascal 6.0 6.1+ptx)
set(_named_volta+tegra 7.2)
set(_named_volta 7.0+ptx)
set(_named_turing 7.5+ptx)
set(_named_ampere+tegra 8.7)
set(_named_ampere 8.0 8.6+ptx)
set(_named_ada 8.9+ptx)
set(_named_hopper 9.0+ptx)
set(_named_blackwell+tegra 11.0)
set(_named_blackwell 10.0 10.3 12.0 12.1+ptx)

function(_pagedkv_reject entry cause)
  message(FATAL_ERROR "pagedkv: cannot build for architecture ${entry}: ${cause}")
endfunction()

# Lower-case entries, with names replaced by their numbers.
function(pagedkv_split_architectures text result)
  string(TOLOWER "${text}" text)
  string(REGEX REPLACE "[ \t]*\\+[ \t]*" "+" text "${text}")
  string(REGEX MATCHALL "[^ \t\r\n;,\"']+" words "${text}")
  set(entries "")
  foreach(word IN LISTS words)
    string(REGEX REPLACE "\\+ptx$" "" name "${word}")
    if(DEFINED "_named_${name}")
      list(APPEND entries ${_named_${name}})
    else()
      list(APPEND entries "${word}")
    endif()
  endforeach()
  set(${result} "${entries}" PARENT_SCOPE)
endfunction()

# The list that supports these GPUs. One that is newer than the toolkit runs the machine code of an
# older GPU of its generation, or else PTX. GPUs older than any kernel are left out.
function(pagedkv_architectures_for_gpus gpus known result)
  set(entries "")
  foreach(gpu IN LISTS gpus)
    if(gpu VERSION_LESS PAGEDKV_OLDEST_ARCHITECTURE)
      message(WARNING "pagedkv: no kernels for the GPU of compute capability ${gpu}; "
                      "they need ${PAGEDKV_OLDEST_ARCHITECTURE} or later.")
      continue()
    endif()
    set(nearest ${gpu})
    foreach(candidate IN LISTS known)
      # Machine code for Tegra (7.2, 8.7) runs on no other GPU.
      if(candidate STREQUAL gpu OR (candidate VERSION_LESS gpu AND candidate MATCHES "[0569]$"))
        set(nearest ${candidate})
      endif()
    endforeach()
    string(REGEX MATCH "^[0-9]+" generation ${gpu})
    if(nearest VERSION_LESS generation)
      # Its tiles fit the shared memory of every later GPU, unlike those of 8.0 and 9.0.
      set(nearest 8.6+PTX)
    endif()
    list(APPEND entries ${nearest})
  endforeach()
  set(${result} "${entries}" PARENT_SCOPE)
endfunction()

function(_pagedkv_check_architecture entry number toolkit known)
  if(number VERSION_LESS PAGEDKV_OLDEST_ARCHITECTURE)
    _pagedkv_reject(${entry} "the kernels need ${PAGEDKV_OLDEST_ARCHITECTURE} (Volta) or later. \
Remove it from TORCH_CUDA_ARCH_LIST.")
  elseif(number VERSION_LESS 7.5 AND toolkit VERSION_GREATER_EQUAL 13)
    _pagedkv_reject(${entry} "CUDA ${toolkit} has dropped Volta. \
Set CUDA_HOME to a CUDA 11.8 or 12 toolkit, or install a pagedkv wheel.")
  elseif(NOT number IN_LIST known)
    list(JOIN known " " choices)
    _pagedkv_reject(${entry} "CUDA ${toolkit} knows only ${choices}. \
Choose among these in TORCH_CUDA_ARCH_LIST, or set CUDA_HOME to a newer toolkit.")
  elseif(entry MATCHES "9\\.?0a" AND toolkit VERSION_LESS 12)
    _pagedkv_reject(${entry} "it needs CUDA 12, and the toolkit is ${toolkit}. \
Write 9.0 in TORCH_CUDA_ARCH_LIST, or set CUDA_HOME to a newer toolkit.")
  endif()
endfunction()

function(pagedkv_targets text toolkit known ptx_only result)
  pagedkv_split_architectures("${text}" entries)
  set(numbers "")
  set(with_ptx "")
  foreach(entry IN LISTS entries)
    # Only Hopper's kernels use instructions of their own, so other suffixes change nothing.
    if(NOT entry MATCHES "^(sm_?|compute_)?([1-9][0-9]?)\\.?([0-9])[af]?(\\+ptx)?$")
      _pagedkv_reject("'${entry}'" "TORCH_CUDA_ARCH_LIST takes entries like \
8.0, 8.6+PTX, 9.0a or Ampere, separated by semicolons or spaces.")
    endif()
    set(number ${CMAKE_MATCH_2}.${CMAKE_MATCH_3})
    list(APPEND numbers ${number})
    if(entry MATCHES "^compute|ptx$")
      list(APPEND with_ptx ${number})
    endif()
    _pagedkv_check_architecture(${entry} ${number} ${toolkit} "${known}")
  endforeach()
  list(REMOVE_DUPLICATES numbers)
  list(SORT numbers COMPARE NATURAL)

  set(targets "")
  foreach(number IN LISTS numbers)
    if(ptx_only)
      list(APPEND targets ${number}-PTX)
    elseif(number STREQUAL 9.0 AND toolkit VERSION_GREATER_EQUAL 12.3)
      # The PTX of 9.0a runs on no later GPU, so those get plain units of their own.
      list(APPEND targets 9.0a)
      if(number IN_LIST with_ptx)
        list(APPEND targets 9.0-PTX)
      endif()
    elseif(number IN_LIST with_ptx)
      list(APPEND targets ${number}+PTX)
    else()
      list(APPEND targets ${number})
    endif()
  endforeach()
  set(${result} "${targets}" PARENT_SCOPE)
endfunction()

# nvcc's flags for one target.
function(pagedkv_gencode target result)
  string(REGEX REPLACE "\\.|.PTX" "" name ${target})
  set(flags "")
  if(NOT target MATCHES "-PTX")
    list(APPEND flags -gencode=arch=compute_${name},code=sm_${name})
  endif()
  if(target MATCHES "PTX")
    list(APPEND flags -gencode=arch=compute_${name},code=compute_${name})
  endif()
  set(${result} "${flags}" PARENT_SCOPE)
endfunction()
