# These tests share their set-up.
foreach(name loop_guard token_memo turn)
  target_sources(test_chat_${name} PRIVATE tests/chat/scene.c)
endforeach()
