# The tests of the driver layer run their own small kernels instead of the product's.
set(probes ${PROJECT_SOURCE_DIR}/tests/gpu/driver/probes.cu)
mr_kernel_images(probe_kernels ${probes})
mr_sim_kernels(mr_sim_probes ${probes})
mr_library(harness SOURCES tests/gpu/driver/harness.c USES mr_support mr_sim_probes mr_probe_kernels)
foreach(name device port simulator)
  set_target_properties(test_gpu_${name} PROPERTIES LINK_LIBRARIES mr_harness)
endforeach()
