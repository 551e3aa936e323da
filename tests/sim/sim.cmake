# The simulated GPU. Linking mr_sim brings the simulator and the product's kernels, compiled for the host.

add_library(mr_sim_runtime STATIC tests/sim/gpu.cpp tests/sim/driver.cpp tests/sim/executor.cpp tests/sim/queues.cpp
                                 tests/sim/warp.cpp)
target_include_directories(mr_sim_runtime PUBLIC tests)
target_link_libraries(mr_sim_runtime PUBLIC mr_device)
# Most of the tests' time is spent here, so it uses AVX2 if the machine that builds it has that.
include(CheckSourceRuns)
check_source_runs(C "int main(void) { return !__builtin_cpu_supports(\"avx2\") || !__builtin_cpu_supports(\"fma\"); }"
                  MR_HOST_HAS_AVX2)
set(MR_SIM_SPEED -O3 $<$<BOOL:${MR_HOST_HAS_AVX2}>:-mavx2> $<$<BOOL:${MR_HOST_HAS_AVX2}>:-mfma>)
# Products and shuffles are every kernel's inner loop, and touch only what the lanes have checked.
set_source_files_properties(tests/sim/warp.cpp PROPERTIES COMPILE_OPTIONS
                            "${MR_SIM_SPEED};-ffp-contract=fast;-fno-sanitize=all")

# The checks that matter on a GPU. All of them would make the simulator ten times slower.
set(MR_SIM_CHECKS)
if(MORAINE_SANITIZE)
  set(MR_SIM_CHECKS -fno-sanitize=undefined -fsanitize=alignment,bounds -fno-sanitize-address-use-after-scope
                    $<$<CXX_COMPILER_ID:GNU>:--param=asan-stack=0>)
endif()
set_source_files_properties(tests/sim/executor.cpp PROPERTIES COMPILE_OPTIONS "${MR_SIM_CHECKS}")

# mr_sim_kernels(NAME SOURCE...) defines a library NAME whose kernels register themselves before main.
function(mr_sim_kernels name)
  set_source_files_properties(${ARGN} PROPERTIES LANGUAGE CXX)
  add_library(${name}_objects OBJECT ${ARGN})
  target_compile_definitions(${name}_objects PRIVATE MR_SIMULATED)
  target_include_directories(${name}_objects PRIVATE tests tests/sim)
  target_compile_options(${name}_objects PRIVATE ${MR_SIM_SPEED} -fno-strict-aliasing -fno-math-errno
                                                 -fno-exceptions ${MR_SIM_CHECKS})
  mr_whole_library(${name} ${name}_objects)
  target_link_libraries(${name} INTERFACE mr_sim_runtime)
endfunction()

mr_sim_kernels(mr_sim ${MR_KERNEL_SOURCES})
