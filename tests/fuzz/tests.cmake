# The targets serve the test, and the program `fuzzer`, which tools/fuzz.sh builds with clang.
file(GLOB targets CONFIGURE_DEPENDS tests/fuzz/*.c)
list(FILTER targets EXCLUDE REGEX "/(fuzzer|test_properties)\\.c$")
add_library(fuzz_targets STATIC ${targets} "$<FILTER:$<TARGET_OBJECTS:moraine>,EXCLUDE,/main\\.c\\.o>")
target_link_libraries(fuzz_targets PUBLIC mr_testing $<TARGET_PROPERTY:moraine,LINK_LIBRARIES>)
# request.c stands in for the engine's thread and for the model, and config.c for the terminal.
target_link_options(fuzz_targets INTERFACE
                    -Wl,--wrap=mr_engine_thread_submit,--wrap=moraine_job_start,--wrap=moraine_job_suspend,--wrap=mr_console_note)
target_link_libraries(test_fuzz_properties PRIVATE fuzz_targets)

add_executable(fuzzer EXCLUDE_FROM_ALL tests/fuzz/fuzzer.c tests/support/scratch.c)
target_link_libraries(fuzzer PRIVATE fuzz_targets)
target_link_options(fuzzer PRIVATE -fsanitize=fuzzer
                    -Wl,--wrap=__sanitizer_cov_trace_cmp8,--wrap=__sanitizer_cov_trace_const_cmp8)
