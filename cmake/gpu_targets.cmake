# Finds the GPU compilers and resolves MORAINE_GPU_TARGETS. Sets:
#
#   MR_NVCC, MR_HIP_CLANG  the compilers, where found; hip_compiler.cmake has more about the second
#   MR_NVCC_HOST_FLAGS     what lets nvcc read the host's headers
#   MR_CUDA_VERSION        nvcc's release as the driver counts, such as 12040; 0 without nvcc
#   MR_GPU_TARGETS         sm_N is machine code, compute_N is PTX for that GPU and all later ones, and
#                          gfxN is machine code for one AMD chip

set(MR_OLDEST_SM 75)
# src/device/driver_hip.c has the same two lists.
set(MR_AMD_DISCRETE gfx1011 gfx1012 gfx1030 gfx1031 gfx1032 gfx1034 gfx1100 gfx1101 gfx1102 gfx1200 gfx1201)
set(MR_AMD_INTEGRATED gfx1033 gfx1035 gfx1036 gfx1103 gfx1150 gfx1151 gfx1152)
set(MR_RELEASE_TARGETS sm_75 sm_80 sm_86 sm_89 sm_90 sm_120 compute_80 ${MR_AMD_DISCRETE} ${MR_AMD_INTEGRATED})
set(MR_AMD_NODES /sys/class/kfd/kfd/topology/nodes CACHE PATH "Where Linux lists the AMD GPUs")

include(${CMAKE_CURRENT_LIST_DIR}/hip_compiler.cmake)

find_program(MR_NVCC nvcc PATHS /usr/local/cuda/bin /opt/cuda/bin)
find_program(MR_NVIDIA_SMI nvidia-smi)

# nvcc parses the host's math.h. With _GNU_SOURCE, which g++ defines, glibc declares C23's cospi (from 2.41) and rsqrt
# (from 2.42), and these clash with the declarations of CUDA up to 12.9 and up to 13.1.
set(MR_NVCC_HOST_FLAGS -U_GNU_SOURCE -D_DEFAULT_SOURCE)

set(MR_CUDA_VERSION 0)
if(MR_NVCC)
  execute_process(COMMAND ${MR_NVCC} --version OUTPUT_VARIABLE banner)
  if(banner MATCHES "release ([0-9]+)\\.([0-9]+)")
    math(EXPR MR_CUDA_VERSION "${CMAKE_MATCH_1} * 1000 + ${CMAKE_MATCH_2} * 10")
  endif()
  if(MR_CUDA_VERSION LESS 11070)
    message(WARNING "${MR_NVCC} is not used: the kernels need CUDA 11.7 or later.")
    set(MR_CUDA_VERSION 0)
    unset(MR_NVCC CACHE)
  endif()
endif()

# Machine code for each NVIDIA GPU in this machine, or PTX where nvcc is older than the GPU.
function(mr_present_nvidia result)
  set(targets)
  if(MR_NVCC AND MR_NVIDIA_SMI)
    execute_process(COMMAND ${MR_NVIDIA_SMI} --query-gpu=compute_cap --format=csv,noheader
                    OUTPUT_VARIABLE answer RESULT_VARIABLE failed ERROR_QUIET)
    execute_process(COMMAND ${MR_NVCC} --list-gpu-code OUTPUT_VARIABLE known)
    if(NOT failed)
      string(REGEX MATCHALL "[0-9]+\\.[0-9]" capabilities "${answer}")
      list(TRANSFORM capabilities REPLACE "\\." "")
    endif()
    foreach(capability IN LISTS capabilities)
      if(capability LESS MR_OLDEST_SM)
        continue()
      elseif(known MATCHES "sm_${capability}\n")
        list(APPEND targets sm_${capability})
      else()
        list(APPEND targets compute_80)
      endif()
    endforeach()
  endif()
  set(${result} ${targets} PARENT_SCOPE)
endfunction()

# Why kernels for an AMD chip cannot be built, and the remedy; or nothing.
function(mr_amd_obstacle result chip)
  set(obstacle "")
  if(chip MATCHES "^gfx12" AND NOT MR_HIP_WAITS)
    if(MR_HIP_CLANG)
      set(obstacle ", which ${MR_HIP_CLANG} does not")
    endif()
    string(CONCAT obstacle "needs a compiler that emits its hazard waits (s_wait_alu)${obstacle}: install clang-22 and "
                           "lld-22, or name such a clang++ with -DMR_HIP_CLANG=PATH.")
  elseif(NOT MR_HIP_CLANG)
    set(obstacle "needs clang and lld, 19 or later: install clang-22 and lld-22, or the newest that there are.")
  endif()
  set(${result} "${obstacle}" PARENT_SCOPE)
endfunction()

# The AMD chips in this machine that are among those that follow, or the one that the runtime is told to take
# them for. Linux numbers gfx1151 as 110501.
function(mr_present_amd result)
  set(targets)
  file(GLOB nodes ${MR_AMD_NODES}/*/properties)
  foreach(node IN LISTS nodes)
    # A node that this user may not read is no failure.
    execute_process(COMMAND cat ${node} OUTPUT_VARIABLE properties ERROR_QUIET)
    if(properties MATCHES "gfx_target_version (1[0-9])0([0-9])0([0-9])\n")
      set(chip gfx${CMAKE_MATCH_1}${CMAKE_MATCH_2}${CMAKE_MATCH_3})
      if(chip IN_LIST ARGN)
        string(REPLACE "." "" override "gfx$ENV{HSA_OVERRIDE_GFX_VERSION}")
        if(override IN_LIST MR_AMD_DISCRETE OR override IN_LIST MR_AMD_INTEGRATED)
          set(chip ${override})
        endif()
        mr_amd_obstacle(obstacle ${chip})
        if(obstacle)
          message(WARNING "The AMD GPU cannot be used. ${chip} ${obstacle}")
        else()
          list(APPEND targets ${chip})
        endif()
      endif()
    endif()
  endforeach()
  set(${result} ${targets} PARENT_SCOPE)
endfunction()

if(MORAINE_GPU_TARGETS STREQUAL "none")
  set(MR_GPU_TARGETS)
elseif(MORAINE_GPU_TARGETS STREQUAL "all")
  set(MR_GPU_TARGETS ${MR_RELEASE_TARGETS})
elseif(MORAINE_GPU_TARGETS STREQUAL "auto")
  mr_present_nvidia(nvidia)
  mr_present_amd(amd ${MR_AMD_DISCRETE})
  set(MR_GPU_TARGETS ${nvidia} ${amd})
  if(NOT MR_GPU_TARGETS)
    mr_present_amd(MR_GPU_TARGETS ${MR_AMD_INTEGRATED})
  endif()
  if(NOT MR_GPU_TARGETS)
    if(MR_NVCC)
      list(APPEND MR_GPU_TARGETS sm_86 compute_86)
    endif()
    if(MR_HIP_CLANG)
      list(APPEND MR_GPU_TARGETS gfx1100)
    endif()
  endif()
else()
  string(REGEX REPLACE "[ ,]+" ";" MR_GPU_TARGETS "${MORAINE_GPU_TARGETS}")
endif()
list(REMOVE_DUPLICATES MR_GPU_TARGETS)

foreach(target IN LISTS MR_GPU_TARGETS)
  if(target MATCHES "^(sm|compute)_([0-9]+)$" AND CMAKE_MATCH_2 GREATER_EQUAL MR_OLDEST_SM)
    if(NOT MR_NVCC)
      message(FATAL_ERROR "The GPU target ${target} needs nvcc: install the CUDA toolkit, 11.7 or later.")
    endif()
  elseif(target IN_LIST MR_AMD_DISCRETE OR target IN_LIST MR_AMD_INTEGRATED)
    mr_amd_obstacle(obstacle ${target})
    if(obstacle)
      message(FATAL_ERROR "The GPU target ${target} ${obstacle}")
    endif()
  else()
    message(FATAL_ERROR "Unknown GPU target '${target}'. MORAINE_GPU_TARGETS takes auto, all, none, or a list "
                        "of sm_N and compute_N (N from ${MR_OLDEST_SM}) and the gfxN in docs/hardware.md.")
  endif()
endforeach()

if(MR_GPU_TARGETS MATCHES "gfx")
  message(STATUS "AMD's kernels are compiled by ${MR_HIP_CLANG}: ${MR_HIP_RELEASE}")
  if(NOT MR_HIP_TESTED)
    list(JOIN MR_TESTED_CLANGS " and " shown)
    message(WARNING "Moraine's CI has not run the machine code of this compiler, only that of LLVM's clang ${shown}. "
                    "If the GPU fails its self-test, install one of those with its lld, and choose it with "
                    "-DMR_HIP_CLANG=PATH.")
  endif()
endif()

if(MR_GPU_TARGETS)
  list(JOIN MR_GPU_TARGETS " " shown)
  message(STATUS "GPU targets: ${shown}")
else()
  message(STATUS "GPU targets: none, so this build runs on the CPU")
endif()
