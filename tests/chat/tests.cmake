# Two tests share their set-up.
foreach(name token_memo turn)
  target_sources(test_chat_${name} PRIVATE tests/chat/scene.c)
endforeach()
