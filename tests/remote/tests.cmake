add_executable(moraine_with_card tests/remote/local_card.c $<TARGET_OBJECTS:moraine>)
get_target_property(libraries moraine LINK_LIBRARIES)
target_link_libraries(moraine_with_card PRIVATE ${libraries})
set_target_properties(moraine_with_card PROPERTIES RUNTIME_OUTPUT_DIRECTORY tests/remote)
