# One static library per folder.

string(TOLOWER ${CMAKE_SYSTEM_NAME} MR_SYSTEM)

# Only the files that are named for an instruction set may use it: all others run on any x86-64 processor.
set(MR_AVX2_FLAGS -mavx2 -mfma -mf16c -mbmi2)
set(MR_AVX512_FLAGS ${MR_AVX2_FLAGS} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni)

# Sets `result` to the C files of the folders that follow, and of their `linux` or `windows` folders.
function(mr_sources result)
  list(TRANSFORM ARGN APPEND "/*.c" OUTPUT_VARIABLE common)
  list(TRANSFORM ARGN APPEND "/${MR_SYSTEM}/*.c" OUTPUT_VARIABLE special)
  file(GLOB sources CONFIGURE_DEPENDS ${common} ${special})
  set(${result} ${sources} PARENT_SCOPE)
endfunction()

# Defines NAME, which brings the objects of the object library OBJECTS to every program that links it, however
# indirectly. An archive would give only those that something earlier on the linker's line refers to.
function(mr_whole_library name objects)
  add_library(${name} INTERFACE)
  target_link_libraries(${name} INTERFACE $<TARGET_OBJECTS:${objects}>)
  add_dependencies(${name} ${objects})
endfunction()

# mr_library(NAME [FOLDERS ...] [EXCEPT ...] [SOURCES ...] [USES ...]) defines mr_NAME.
function(mr_library name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "FOLDERS;EXCEPT;SOURCES;USES")
  set(sources)
  if(arg_FOLDERS)
    mr_sources(sources ${arg_FOLDERS})
    list(REMOVE_ITEM sources ${arg_EXCEPT} "")
  endif()
  list(APPEND sources ${arg_SOURCES})
  if(NOT sources)
    add_library(mr_${name} INTERFACE)
    target_link_libraries(mr_${name} INTERFACE ${arg_USES})
    return()
  endif()

  foreach(source IN LISTS sources)
    if(source MATCHES "_avx2\\.c$")
      set_source_files_properties(${source} PROPERTIES COMPILE_OPTIONS "${MR_AVX2_FLAGS}")
    elseif(source MATCHES "_avx512\\.c$")
      set_source_files_properties(${source} PROPERTIES COMPILE_OPTIONS "${MR_AVX512_FLAGS}")
    elseif(source MATCHES "_avx512vbmi\\.c$")
      set_source_files_properties(${source} PROPERTIES COMPILE_OPTIONS "${MR_AVX512_FLAGS};-mavx512vbmi;-mgfni")
    endif()
  endforeach()
  add_library(mr_${name} STATIC ${sources})
  target_link_libraries(mr_${name} PUBLIC ${arg_USES})
endfunction()
