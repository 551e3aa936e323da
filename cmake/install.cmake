# The shared library, `cmake --install`, and the packages.

# libmoraine is linked from the objects that the program uses. Calls within it cannot be interposed, so they
# compile as they would in a position-independent program.
set(library_parts mr_base mr_sha256 mr_picture mr_format mr_backend mr_device mr_gpu mr_experts mr_model mr_selftest
                  mr_sampling mr_speculative mr_prefix_cache mr_plan mr_machine mr_engine kernels_embedded)
foreach(part IN LISTS library_parts)
  set_target_properties(${part} PROPERTIES POSITION_INDEPENDENT_CODE ON)
  target_compile_options(${part} PRIVATE -fno-semantic-interposition)
endforeach()

# ---- The library ----

file(STRINGS include/moraine.h version REGEX "^#define MORAINE_VERSION ")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" MR_VERSION "${version}")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS include/moraine.h)

set(exports ${PROJECT_SOURCE_DIR}/packaging/libmoraine.map)
# Nothing refers to the objects that define moraine.h, so they are named.
add_library(libmoraine SHARED $<TARGET_OBJECTS:mr_engine> $<TARGET_OBJECTS:mr_machine> $<TARGET_OBJECTS:mr_plan>
                              $<TARGET_OBJECTS:mr_sampling> $<TARGET_OBJECTS:mr_base>)
target_link_libraries(libmoraine PRIVATE mr_engine)
target_link_options(libmoraine PRIVATE LINKER:--version-script=${exports} LINKER:--as-needed)
# The interface only grows, so the name that programs are linked to stays the same in every release.
set_target_properties(libmoraine PROPERTIES OUTPUT_NAME moraine VERSION ${MR_VERSION} SOVERSION 0
                                            LINK_DEPENDS ${exports})

# ---- What the program writes about itself ----

set(generated ${PROJECT_BINARY_DIR}/generated)
file(MAKE_DIRECTORY ${generated})
add_custom_command(
  OUTPUT ${generated}/moraine.1.gz ${generated}/moraine ${generated}/_moraine ${generated}/moraine.fish
  COMMAND moraine --generate man > moraine.1
  COMMAND gzip -9nf moraine.1
  COMMAND moraine --generate bash > moraine
  COMMAND moraine --generate zsh > _moraine
  COMMAND moraine --generate fish > moraine.fish
  DEPENDS moraine
  WORKING_DIRECTORY ${generated}
  COMMENT "Writing the manual page and the completions")
add_custom_target(manual ALL DEPENDS ${generated}/moraine.1.gz)

# ---- cmake --install ----

set(CMAKE_INSTALL_DOCDIR share/doc/moraine CACHE PATH "Where the documentation is installed")
include(GNUInstallDirs)
# The pkg-config file finds the prefix from its own place, so that an installation can be moved.
file(RELATIVE_PATH MR_PKGCONFIG_TO_INCLUDES ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(packaging/moraine.pc.in ${generated}/moraine.pc @ONLY)

set(data ${CMAKE_INSTALL_DATADIR})
install(TARGETS moraine)
if(MORAINE_BUNDLED_LICENSES) # Debian's static libraries cannot be linked into a shared one
  install(DIRECTORY ${MORAINE_BUNDLED_LICENSES}/ DESTINATION ${CMAKE_INSTALL_DOCDIR}/LICENSES)
else()
  install(TARGETS libmoraine)
  install(FILES include/moraine.h TYPE INCLUDE)
  install(FILES ${generated}/moraine.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
endif()
install(FILES ${generated}/moraine.1.gz DESTINATION ${CMAKE_INSTALL_MANDIR}/man1)
install(FILES ${generated}/moraine DESTINATION ${data}/bash-completion/completions)
install(FILES ${generated}/moraine.fish DESTINATION ${data}/fish/vendor_completions.d)
# Debian's zsh looks in a folder of its own under /usr, and in the usual one under /usr/local.
install(CODE "
  set(folder site-functions)
  if(CMAKE_INSTALL_PREFIX STREQUAL /usr AND EXISTS /etc/debian_version)
    set(folder vendor-completions)
  endif()
  set(data \"${data}\")
  cmake_path(ABSOLUTE_PATH data BASE_DIRECTORY \"\${CMAKE_INSTALL_PREFIX}\")
  file(INSTALL \"${generated}/_moraine\" DESTINATION \"\${data}/zsh/\${folder}\")")
install(FILES packaging/moraine.service DESTINATION lib/systemd/user)
install(DIRECTORY docs/ LICENSES TYPE DOC)
install(FILES LICENSE TYPE DOC RENAME copyright)
install(FILES packaging/haproxy.cfg DESTINATION ${CMAKE_INSTALL_DOCDIR}/examples)

# ---- cpack ----

set(CPACK_GENERATOR TGZ)
find_program(MR_DPKG_SHLIBDEPS dpkg-shlibdeps)
if(MR_DPKG_SHLIBDEPS)
  list(APPEND CPACK_GENERATOR DEB)
endif()
set(CPACK_SOURCE_GENERATOR "")
set(CPACK_PACKAGE_VERSION ${MR_VERSION})
set(CPACK_PACKAGE_FILE_NAME moraine-${MR_VERSION}-linux-${CMAKE_SYSTEM_PROCESSOR})
set(CPACK_PACKAGE_CONTACT "The Moraine authors" CACHE STRING "The package's maintainer, as in Name <address>")
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "inference engine and server for Qwen3.8-Flash-Next")
set(CPACK_STRIP_FILES ON)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_DESCRIPTION "Moraine runs a 125B-parameter language model on one PC, with a GPU and the CPU
working together. It downloads models, chats, and serves the usual HTTP APIs.")
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_GENERATE_SHLIBS ON)
set(CPACK_DEBIAN_PACKAGE_GENERATE_SHLIBS_POLICY ">=")
set(CPACK_DEBIAN_PACKAGE_DEPENDS ca-certificates)
set(CPACK_DEBIAN_PACKAGE_SUGGESTS libcuda1)
include(CPack)
