# Three tests share their set-up, and test_schemas.py drives the program `walker`.
foreach(name matcher recall turn)
  target_sources(test_chat_${name} PRIVATE tests/chat/scene.c)
endforeach()

add_executable(chat_walker tests/chat/walker.c tests/chat/scene.c)
target_link_libraries(chat_walker PRIVATE mr_support mr_chat)
set_target_properties(chat_walker PROPERTIES OUTPUT_NAME walker RUNTIME_OUTPUT_DIRECTORY tests/chat)
