# The RDNA interpreter, as a libamdhip64 in the folder rdna/lib. It decodes with LLVM's disassembler.
find_library(MR_LLVM NAMES LLVM-23 LLVM-22 LLVM-21 LLVM)
# A sanitizer's runtime would have to be loaded before the preloaded library.
if(NOT MR_LLVM OR MORAINE_SANITIZE OR MORAINE_SANITIZE_THREADS)
  return()
endif()

file(GLOB interpreter CONFIGURE_DEPENDS tests/rdna/*.cpp)
add_library(rdna SHARED ${interpreter} tests/sim/gpu.cpp tests/sim/queues.cpp src/base/error.c)
target_include_directories(rdna PRIVATE tests)
target_link_libraries(rdna PRIVATE ${MR_LLVM} Threads::Threads)
# Each instruction is a loop over 32 lanes, which should become a few of this machine's widest instructions.
target_compile_options(rdna PRIVATE -march=native -mprefer-vector-width=512 -fno-math-errno -fno-trapping-math
                                    -fvisibility=hidden -Wno-psabi)
set_target_properties(rdna PROPERTIES OUTPUT_NAME amdhip64 SOVERSION 7 LIBRARY_OUTPUT_DIRECTORY rdna/lib)

add_library(rdna_kfd SHARED tests/rdna/kfd.c)
set_target_properties(rdna_kfd PROPERTIES LIBRARY_OUTPUT_DIRECTORY rdna/lib)
add_dependencies(rdna rdna_kfd)
configure_file(tests/rdna/run.in rdna/run @ONLY FILE_PERMISSIONS OWNER_READ OWNER_WRITE OWNER_EXECUTE)
