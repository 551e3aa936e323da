target_sources(test_selftest_faults PRIVATE tests/selftest/faulty.c)

add_executable(moraine_faulty tests/selftest/faulty.c tests/selftest/faulty_gpu.c $<TARGET_OBJECTS:moraine>)
get_target_property(libraries moraine LINK_LIBRARIES)
target_link_libraries(moraine_faulty PRIVATE mr_sim ${libraries})
set_target_properties(moraine_faulty PROPERTIES RUNTIME_OUTPUT_DIRECTORY tests/selftest)
