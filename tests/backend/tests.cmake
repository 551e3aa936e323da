# The emulation passes vectors that are wider than the registers, and need not be fast.
target_compile_options(test_backend_cpu_emulated PRIVATE -Wno-psabi -O1)

# Older processors must find their level, and meet no instruction beyond it.
find_program(MR_QEMU qemu-x86_64)
if(MR_QEMU AND CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64" AND NOT MORAINE_SANITIZE)
  foreach(entry IN ITEMS Nehalem:reference SandyBridge:reference Haswell,-xsave:reference Haswell:AVX2)
    string(REPLACE ":" ";" entry ${entry})
    list(POP_FRONT entry processor level)
    mr_add_test(backend/cpu_dispatch_${processor}
                ${MR_QEMU} -cpu ${processor} $<TARGET_FILE:test_backend_cpu_dispatch> ${level})
  endforeach()
else()
  mr_add_test(backend/cpu_dispatch_older sh -c "echo skipped: needs qemu-x86_64 and no sanitizer && exit 77")
endif()
