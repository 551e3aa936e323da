# Prompts of 20,000 tokens take too long under a sanitizer. cli/launch covers the command itself.
if(MORAINE_SANITIZE OR MORAINE_SANITIZE_THREADS)
  set_tests_properties(agents/claude agents/codex PROPERTIES DISABLED ON)
endif()
