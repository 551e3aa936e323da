# These borrow the set-up of tests/chat. test_schemas.py drives the program `walker`.
target_sources(test_grammar_matcher PRIVATE tests/chat/scene.c)

add_executable(grammar_walker tests/grammar/walker.c tests/chat/scene.c)
target_link_libraries(grammar_walker PRIVATE mr_support mr_chat)
set_target_properties(grammar_walker PROPERTIES OUTPUT_NAME walker RUNTIME_OUTPUT_DIRECTORY tests/grammar)
