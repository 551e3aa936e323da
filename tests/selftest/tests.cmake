target_sources(test_selftest_faults PRIVATE tests/selftest/faulty.c)
