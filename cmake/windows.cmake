# What src/base/windows/ links, and what a program for Windows needs. tools/windows/zip.sh drives this build.
set(MR_CRYPTO_LIBRARY bcrypt)
set(math ${PROJECT_BINARY_DIR}/libwindows_math.a)
execute_process(COMMAND x86_64-w64-mingw32-dlltool -d ${PROJECT_SOURCE_DIR}/packaging/windows/math.def -l ${math}
                WORKING_DIRECTORY ${PROJECT_BINARY_DIR} COMMAND_ERROR_IS_FATAL ANY)
set(MR_SYSTEM_LIBRARIES ${math} bcrypt ws2_32)

# Stacks are as large as on Linux. The embedded files are in .rodata, a name that means nothing to Windows.
add_link_options(LINKER:--stack,8388608 "SHELL:-Xlinker -Xlink=-section:.rodata,R" LINKER:--no-insert-timestamp)

enable_language(RC)
set(MR_PROGRAM_RESOURCES packaging/windows/moraine.rc)
set_source_files_properties(${MR_PROGRAM_RESOURCES} PROPERTIES INCLUDE_DIRECTORIES ${PROJECT_SOURCE_DIR}/packaging/windows
                            OBJECT_DEPENDS ${PROJECT_SOURCE_DIR}/packaging/windows/moraine.manifest)
