add_executable(moraine_with_gpu tests/remote/local_gpu.c $<TARGET_OBJECTS:moraine>)
get_target_property(libraries moraine LINK_LIBRARIES)
target_link_libraries(moraine_with_gpu PRIVATE ${libraries})
set_target_properties(moraine_with_gpu PROPERTIES RUNTIME_OUTPUT_DIRECTORY tests/remote)
