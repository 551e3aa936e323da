# libmoraine is linked from the objects that the program uses. Calls within it cannot be interposed, so they
# compile as they would in a position-independent program.
set(library_parts mr_base mr_format mr_backend mr_device mr_gpu mr_experts mr_model mr_engine kernels_embedded)
foreach(part IN LISTS library_parts)
  set_target_properties(${part} PROPERTIES POSITION_INDEPENDENT_CODE ON)
  target_compile_options(${part} PRIVATE -fno-semantic-interposition)
endforeach()
