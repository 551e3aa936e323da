target_link_libraries(test_picture_encoder PRIVATE mr_sim)
target_link_libraries(test_picture_jobs PRIVATE mr_sim)

add_executable(moraine_simulated tests/picture/simulated_gpu.c $<TARGET_OBJECTS:moraine>)
get_target_property(libraries moraine LINK_LIBRARIES)
target_link_libraries(moraine_simulated PRIVATE ${libraries} mr_sim)
set_target_properties(moraine_simulated PROPERTIES RUNTIME_OUTPUT_DIRECTORY tests/picture)
