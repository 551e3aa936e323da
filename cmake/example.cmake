# The program of docs/library.md. Its test is in tests/engine/tests.cmake.
add_executable(example_answers examples/answers.c)
target_link_libraries(example_answers PRIVATE mr_engine)
set_target_properties(example_answers PROPERTIES OUTPUT_NAME answers RUNTIME_OUTPUT_DIRECTORY examples)
