mr_add_test(engine/example sh -ec [[
  answers=$("$0" test "What is 17 + 25?" "Count from 3 to 6.")
  echo "$answers"
  test "$answers" = "$(printf '17 + 25 = 42\n3, 4, 5, 6')"
]] $<TARGET_FILE:example_answers>)

target_link_options(test_engine_memory PRIVATE LINKER:--wrap=mr_quota_find)
target_link_options(test_engine_unload PRIVATE LINKER:--wrap=mr_quota_find,--wrap=mr_part_read)
