# The tests, by folder. ctest names each FOLDER/NAME.
#
#   tests/FOLDER/test_NAME.c   (or .cpp) cmocka: target test_FOLDER_NAME, program tests/FOLDER/test_NAME
#   tests/FOLDER/test_NAME.py  run by python3, with the program in $MORAINE; exit status 77 means skipped
#   tests/FOLDER/tests.cmake   optional: what that folder's tests need beyond this
#   tests/support/             helpers for all of them, included as "support/NAME.h"
#   tests/sim/                 the simulated GPU, included as "sim/sim.h"

pkg_check_modules(cmocka REQUIRED IMPORTED_TARGET cmocka)
find_program(MR_PYTHON python3 REQUIRED)

add_library(mr_testing INTERFACE)
target_include_directories(mr_testing INTERFACE tests)
target_link_libraries(mr_testing INTERFACE PkgConfig::cmocka PkgConfig::json)
mr_library(support FOLDERS tests/support USES mr_testing mr_base)

include(tests/sim/sim.cmake)

function(mr_add_test name)
  add_test(NAME ${name} COMMAND ${ARGN} WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 77 TIMEOUT 1200)
endfunction()

# mr_test_folder(FOLDER LIBRARY...)
function(mr_test_folder folder)
  file(GLOB programs CONFIGURE_DEPENDS tests/${folder}/test_*.c tests/${folder}/test_*.cpp)
  foreach(source IN LISTS programs)
    string(REGEX REPLACE ".*/test_(.*)\\.c(pp)?$" "\\1" name ${source})
    set(target test_${folder}_${name})
    add_executable(${target} ${source})
    target_link_libraries(${target} PRIVATE mr_support ${ARGN})
    set_target_properties(${target} PROPERTIES OUTPUT_NAME test_${name} RUNTIME_OUTPUT_DIRECTORY tests/${folder})
    mr_add_test(${folder}/${name} ${target})
  endforeach()

  file(GLOB scripts CONFIGURE_DEPENDS tests/${folder}/test_*.py)
  foreach(script IN LISTS scripts)
    string(REGEX REPLACE ".*/test_(.*)\\.py$" "\\1" name ${script})
    mr_add_test(${folder}/${name} ${MR_PYTHON} -B ${script})
    set_tests_properties(${folder}/${name} PROPERTIES ENVIRONMENT MORAINE=${PROJECT_BINARY_DIR}/moraine)
  endforeach()

  file(GLOB extra CONFIGURE_DEPENDS tests/${folder}/tests.cmake)
  if(extra)
    include(${extra})
  endif()
endfunction()

# What a folder's tests link. Folders without a line get everything but the simulator.
set(uses_base mr_base)
set(uses_json mr_json)
set(uses_format mr_format)
set(uses_backend mr_model)
set(uses_gpu mr_sim mr_model mr_experts)
set(uses_experts mr_sim mr_model mr_experts)
set(uses_model mr_model)
set(uses_selftest mr_sim mr_engine)
set(uses_sampling mr_sampling)
set(uses_speculative mr_speculative)
set(uses_prefix_cache mr_engine)
set(uses_plan mr_plan)
set(uses_machine mr_machine)
set(uses_engine mr_sim mr_engine)
set(uses_hub mr_hub)
set(uses_server mr_server)

file(GLOB folders CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR}/tests tests/*)
foreach(folder IN LISTS folders)
  if(NOT DEFINED uses_${folder})
    set(uses_${folder} mr_chat)
  endif()
  mr_test_folder(${folder} ${uses_${folder}})
endforeach()

# The longest start first, so that no core is idle at the end.
set_tests_properties(gpu/backend gpu/kernels gpu/states experts/cache PROPERTIES COST 100)
