# The tests of the driver layer run their own small kernels instead of the product's.
set(probes ${PROJECT_SOURCE_DIR}/tests/gpu/driver/probes.cu)
mr_kernel_images(probe_kernels ${probes})
mr_sim_kernels(mr_sim_probes ${probes})
mr_library(harness SOURCES tests/gpu/driver/harness.c USES mr_support mr_sim_probes mr_probe_kernels)
foreach(name device port simulator)
  set_target_properties(test_gpu_${name} PROPERTIES LINK_LIBRARIES mr_harness)
endforeach()

add_library(mock_nvml SHARED tests/gpu/driver/mock_nvml.c)
add_library(mock_cuda SHARED tests/gpu/driver/mock_cuda.c tests/gpu/driver/mock_defaults.c)
target_include_directories(mock_nvml PUBLIC tests)
target_link_libraries(mock_cuda PUBLIC mock_nvml)
set_target_properties(mock_nvml PROPERTIES OUTPUT_NAME nvidia-ml)
set_target_properties(mock_cuda PROPERTIES OUTPUT_NAME cuda)
set_target_properties(mock_nvml mock_cuda PROPERTIES SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY tests/gpu/mocks)
# As an RPATH, unlike a RUNPATH, the mocks' folder comes before a real driver in LD_LIBRARY_PATH.
foreach(name nvidia amd)
  set_target_properties(test_gpu_${name} PROPERTIES LINK_LIBRARIES "mr_support;mr_device;mock_cuda")
  target_link_options(test_gpu_${name} PRIVATE LINKER:--no-as-needed,--disable-new-dtags)
endforeach()

foreach(release 5 7)
  add_library(mock_hip${release} SHARED tests/gpu/driver/mock_hip.c tests/gpu/driver/mock_defaults.c)
  target_include_directories(mock_hip${release} PRIVATE tests)
  target_compile_definitions(mock_hip${release} PRIVATE MOCK_HIP=${release})
  set_target_properties(mock_hip${release} PROPERTIES OUTPUT_NAME amdhip64 SOVERSION ${release}
                        LIBRARY_OUTPUT_DIRECTORY tests/gpu/mocks/hip${release}/lib)
  add_dependencies(test_gpu_amd mock_hip${release})
endforeach()
target_compile_definitions(test_gpu_amd PRIVATE MOCKS="${PROJECT_BINARY_DIR}/tests/gpu/mocks")

find_path(MR_HIP_INCLUDE hip/hip_runtime_api.h HINTS $ENV{ROCM_PATH}/include /opt/rocm/include)
if(MR_HIP_INCLUDE)
  target_include_directories(test_gpu_hip_api SYSTEM PRIVATE ${MR_HIP_INCLUDE})
  target_compile_definitions(test_gpu_hip_api PRIVATE MR_HAVE_HIP_HEADERS)
endif()
set_target_properties(test_gpu_hip_api PROPERTIES LINK_LIBRARIES mr_support)
set_target_properties(test_gpu_hip_library PROPERTIES LINK_LIBRARIES "mr_support;mr_device;mr_probe_kernels")

if(MR_NVCC)
  file(REAL_PATH ${MR_NVCC} toolkit)
  cmake_path(SET toolkit NORMALIZE ${toolkit}/../..)
  find_path(MR_CUDA_INCLUDE cuda.h HINTS ${toolkit}/include)
  find_library(MR_CUDA_STUB cuda HINTS ${toolkit}/lib64/stubs PATH_SUFFIXES stubs)
endif()
if(MR_CUDA_INCLUDE AND MR_CUDA_STUB)
  target_include_directories(test_gpu_cuda_api SYSTEM PRIVATE ${MR_CUDA_INCLUDE})
  target_compile_definitions(test_gpu_cuda_api PRIVATE MR_CUDA_STUB="${MR_CUDA_STUB}")
endif()
set_target_properties(test_gpu_cuda_api PROPERTIES LINK_LIBRARIES "mr_support;${CMAKE_DL_LIBS}")

# AMD's matrix operations are written in clang's vector types.
find_program(MR_TILES_CLANG NAMES clang++-19 clang++-20 clang++-21)
foreach(family GFX10 GFX11 GFX12)
  mr_add_test(gpu/tiles_${family} sh -ec [[
    test -x "$0" || (echo "skipped: needs clang++-19" && exit 77)
    "$0" -std=c++17 -Wall -Wextra -Werror -Wno-psabi "-D__$1__" "-I$2/src" -o "$3" "$2/tests/gpu/driver/amd_tiles.cpp"
    "$3"
  ]] ${MR_TILES_CLANG} ${family} ${PROJECT_SOURCE_DIR} ${PROJECT_BINARY_DIR}/tests/gpu/tiles_${family})
endforeach()
