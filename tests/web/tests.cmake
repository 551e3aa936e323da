# The page's tests against a mock run no C, so a sanitizer has nothing to add.
if(MORAINE_SANITIZE OR MORAINE_SANITIZE_THREADS)
  set_tests_properties(web/page PROPERTIES DISABLED ON)
endif()
