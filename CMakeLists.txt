# Builds pagedkv._C. `pip install .` calls this; docs/install.md shows how to call it by hand.
cmake_minimum_required(VERSION 3.25)
project(pagedkv LANGUAGES NONE)

# The attention kernels, as storage/key size/value size. Each row is compiled for every element type
# and architecture as a unit of its own.
set(instance_table
    Plain/64/64 Plain/96/96 Plain/128/128 Plain/192/128 Plain/192/192 Plain/256/256
    Plain/576/256
    Packed/64/64 Packed/128/128 Packed/256/256
    Fp8/64/64 Fp8/128/128 Fp8/256/256 Fp8/576/256
    Int8/64/64 Int8/128/128 Int8/256/256
    Int4/64/64 Int4/128/128 Int4/256/256)

set(TORCH_CUDA_ARCH_LIST "$ENV{TORCH_CUDA_ARCH_LIST}" CACHE STRING "Empty: the visible GPUs")
set(PAGEDKV_INSTANCES "" CACHE STRING "Build only the units that match, like Half/Plain/128/128")
option(PAGEDKV_PTX_ONLY "Embed PTX and no machine code, to run one GPU's code on a later one" OFF)
find_program(Python_EXECUTABLE python3 REQUIRED)

include(cmake/architectures.cmake)
include(cmake/toolkit.cmake)

# Which architectures, if any.

if("$ENV{PAGEDKV_CUDA}" STREQUAL "0")
  message(STATUS "pagedkv: building without the CUDA backend, since PAGEDKV_CUDA=0")
  return()
endif()

pagedkv_split_architectures("${TORCH_CUDA_ARCH_LIST}" requested)
pagedkv_find_nvcc()
if(NOT CMAKE_CUDA_COMPILER)
  if(NOT requested STREQUAL "")
    message(FATAL_ERROR "pagedkv: TORCH_CUDA_ARCH_LIST asks for '${TORCH_CUDA_ARCH_LIST}', but there "
                        "is no nvcc ${PAGEDKV_NVCC_SEARCH}. Set CUDA_HOME to a CUDA toolkit, or "
                        "unset TORCH_CUDA_ARCH_LIST to install without the CUDA backend.")
  endif()
  message(STATUS "pagedkv: building without the CUDA backend: no nvcc ${PAGEDKV_NVCC_SEARCH}")
  return()
endif()
pagedkv_describe_toolkit(toolkit known)

if(requested MATCHES "^(native|auto)?$")
  # The driver is asked directly, because nvidia-smi reports no capability before version 510.
  execute_process(COMMAND ${Python_EXECUTABLE} "${PROJECT_SOURCE_DIR}/pagedkv/cuda_driver.py"
                  OUTPUT_VARIABLE text COMMAND_ERROR_IS_FATAL ANY)
  string(REGEX MATCHALL "[0-9.]+" gpus "${text}")
  if(gpus)
    pagedkv_architectures_for_gpus("${gpus}" "${known}" requested)
  else()
    set(requested 8.0+PTX)
  endif()
endif()
pagedkv_targets("${requested}" ${toolkit} "${known}" ${PAGEDKV_PTX_ONLY} targets)
if(NOT targets)
  message(STATUS "pagedkv: building without the CUDA backend, which supports none of these GPUs")
  return()
endif()

# The tools.

pagedkv_choose_compiler(${toolkit})
pagedkv_describe_python(python_flags module_suffix)
message(STATUS "pagedkv: building for ${targets} with CUDA ${toolkit} (${CMAKE_CUDA_COMPILER})")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CUDA_ARCHITECTURES OFF)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_SKIP_RPATH ON)
foreach(language CXX CUDA)
  set(CMAKE_${language}_STANDARD 17)
  set(CMAKE_${language}_STANDARD_REQUIRED ON)
  set(CMAKE_${language}_VISIBILITY_PRESET hidden)
  enable_language(${language})
endforeach()

include_directories(csrc)
add_compile_options(
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>"
  "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;-Xfatbin=-compress-all>")
# A toolkit that was replaced under the same path must not reuse the old one's objects.
add_compile_definitions(PAGEDKV_NVCC_VERSION=${toolkit})

# The module.

file(GLOB_RECURSE sources CONFIGURE_DEPENDS csrc/*.cpp csrc/*.cu)
list(FILTER sources EXCLUDE REGEX "/instance\\.cu$")
add_library(_C MODULE ${sources})
set_target_properties(_C PROPERTIES PREFIX "" SUFFIX "${module_suffix}")
target_include_directories(_C SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_link_options(_C PRIVATE
  "LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/exports.map" $<$<CONFIG:Release>:-s>)
install(TARGETS _C LIBRARY DESTINATION .)

string(REPLACE "-PTX" "+PTX" built "${targets}")
file(CONFIGURE OUTPUT architectures.h CONTENT "#define PAGEDKV_ARCHITECTURES \"${built}\"\n")
file(GLOB binding_sources CONFIGURE_DEPENDS csrc/bindings/python/*.cpp)
set_source_files_properties(${binding_sources} PROPERTIES
  COMPILE_OPTIONS "${python_flags};-include;${PROJECT_BINARY_DIR}/architectures.h")

foreach(target IN LISTS targets)
  pagedkv_gencode(${target} gencode)
  target_compile_options(_C PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${gencode}>")

  # At its default level, ptxas spills in some main loops of these three. That of CUDA 11 does not,
  # and at a lower level it would wait twice as long for sm80's reads of shared memory.
  if(target STREQUAL "9.0a")
    list(APPEND gencode -Xptxas=--register-usage-level=3)
  elseif(target MATCHES "^(7\\.5|8\\.0)" AND toolkit VERSION_GREATER_EQUAL 12)
    list(APPEND gencode -Xptxas=--register-usage-level=4)
  endif()

  string(REGEX REPLACE "[^0-9]" "" arch ${target})
  string(REGEX MATCH PTX ptx ${target})
  set(elements Half)
  if(arch GREATER_EQUAL 80)
    list(APPEND elements BFloat16)
  endif()
  foreach(row IN LISTS instance_table)
    string(REPLACE "/" ";" columns ${row})
    list(POP_FRONT columns storage key_dim value_dim)
    foreach(element IN LISTS elements)
      if(NOT "${element}/${row}" MATCHES "${PAGEDKV_INSTANCES}")
        continue()
      endif()
      set(unit ${target}_${element}_${storage}_${key_dim}_${value_dim})
      add_library(${unit} OBJECT csrc/attention/instance.cu)
      target_compile_options(${unit} PRIVATE ${gencode})
      target_compile_definitions(${unit} PRIVATE
        PAGEDKV_ARCH=${arch}
        PAGEDKV_WGMMA=$<STREQUAL:${target},9.0a>
        PAGEDKV_PTX=$<BOOL:${ptx}>
        PAGEDKV_ELEMENT=${element}
        PAGEDKV_STORAGE=${storage}
        PAGEDKV_KEY_DIM=${key_dim}
        PAGEDKV_VALUE_DIM=${value_dim})
      # As objects, not an archive: nothing refers to a unit but its own static initialiser.
      target_sources(_C PRIVATE $<TARGET_OBJECTS:${unit}>)
    endforeach()
  endforeach()
endforeach()
