# test_vocabulary.py drives the program `draft_coverage`.
add_executable(graft_draft_coverage tests/graft/draft_coverage.c)
target_link_libraries(graft_draft_coverage PRIVATE mr_speculative)
set_target_properties(graft_draft_coverage PROPERTIES OUTPUT_NAME draft_coverage RUNTIME_OUTPUT_DIRECTORY tests/graft)
