# Compiles each kernel file to device code for each GPU target, and embeds the images in the program.
# The target `kernels` compiles them all.

include(${CMAKE_CURRENT_LIST_DIR}/gpu_targets.cmake)

set(MR_KERNEL_FLAGS -std=c++17 -O3 -I${PROJECT_SOURCE_DIR}/src)
set(MR_NVCC_FLAGS -fmad=false ${MR_NVCC_HOST_FLAGS})
list(APPEND MR_HIP_FLAGS -ffp-contract=off -fno-strict-aliasing -Wall -Wextra)
# A lambda that stays a call keeps all that it captures in scratch memory.
list(APPEND MR_HIP_FLAGS -mllvm -amdgpu-early-inline-all=true -mllvm -amdgpu-function-calls=false)
# LLVM does not know of every permute, DPP and WMMA instruction that it reads other lanes, and would sink those into
# branches where the lanes are off (llvm-project pull requests 142962, 178314 and 183334).
list(APPEND MR_HIP_FLAGS -mllvm -disable-machine-sink)
# A flat access goes to the LDS or to global memory by its address before the instruction's offset is added. Before 22,
# LLVM may leave that address just below the LDS. It folds no offsets for a chip with this feature, which gfx101x has.
if(MR_HIP_MAJOR LESS 22)
  list(APPEND MR_HIP_FLAGS -Xclang -target-feature -Xclang +flat-segment-offset-bug)
endif()
# gfx10's products make one loop too long to unroll. tools/check_kernels.py finds where that would matter.
list(APPEND MR_HIP_FLAGS -Wno-pass-failed)
if(MORAINE_WERROR)
  list(APPEND MR_NVCC_FLAGS -Werror all-warnings)
  list(APPEND MR_HIP_FLAGS -Werror)
endif()
# Only device code is compiled, so the host compiler merely preprocesses and its version does not matter.
list(APPEND MR_NVCC_FLAGS -allow-unsupported-compiler)

function(mr_compile_kernel source target image)
  set(dependencies -MD -MF ${image}.d -MT ${image})
  if(target MATCHES "^gfx")
    set(command ${MR_HIP_CLANG} ${MR_HIP_FLAGS} --offload-arch=${target})
    # clang 22 ignores -MD where it compiles no host code.
    set(dependencies -Xclang -dependency-file -Xclang ${image}.d -Xclang -MT -Xclang ${image})
  elseif(target MATCHES "^sm_")
    set(command ${MR_NVCC} ${MR_NVCC_FLAGS} -cubin -arch=${target})
  else()
    set(command ${MR_NVCC} ${MR_NVCC_FLAGS} -ptx -arch=${target})
  endif()
  cmake_path(GET source FILENAME name)
  add_custom_command(
    OUTPUT ${image}
    COMMAND ${command} ${MR_KERNEL_FLAGS} ${dependencies} -o ${image} ${source}
    DEPENDS ${source}
    DEPFILE ${image}.d
    COMMENT "Compiling ${name} for ${target}"
    VERBATIM)
endfunction()

# mr_kernel_images(NAME SOURCE...) defines the target NAME, which compiles the sources for every GPU target,
# and the library mr_NAME, which defines `mr_images`.
function(mr_kernel_images name)
  set(folder ${PROJECT_BINARY_DIR}/${name})
  file(MAKE_DIRECTORY ${folder})
  set(embedded)
  foreach(source IN LISTS ARGN)
    cmake_path(GET source STEM stem)
    foreach(target IN LISTS MR_GPU_TARGETS)
      set(image ${folder}/${stem}.${target})
      mr_compile_kernel(${source} ${target} ${image})
      list(APPEND embedded ${image})
    endforeach()
  endforeach()

  # Rewritten only when it changes, which is how dropping a target reaches images.c.
  list(JOIN MR_GPU_TARGETS " " targets)
  file(CONFIGURE OUTPUT ${folder}/images.cmake
       CONTENT "set(images \"${embedded}\")\nset(targets \"${targets}\")\nset(cuda_version ${MR_CUDA_VERSION})
set(hip_command \"${MR_HIP_CLANG};${MR_HIP_FLAGS};${MR_KERNEL_FLAGS}\")\n")
  set(script ${PROJECT_SOURCE_DIR}/cmake/embed_images.cmake)
  add_custom_command(
    OUTPUT ${folder}/images.c
    COMMAND ${CMAKE_COMMAND} -DFOLDER=${folder} -P ${script}
    DEPENDS ${embedded} ${folder}/images.cmake ${script}
    COMMENT "Embedding ${name}"
    VERBATIM)
  add_library(${name}_embedded OBJECT ${folder}/images.c)
  mr_whole_library(mr_${name} ${name}_embedded)
  add_custom_target(${name} ALL)
  add_dependencies(${name} ${name}_embedded)
endfunction()

file(GLOB MR_KERNEL_SOURCES CONFIGURE_DEPENDS src/backend/gpu/kernels/*.cu)
mr_kernel_images(kernels ${MR_KERNEL_SOURCES})
