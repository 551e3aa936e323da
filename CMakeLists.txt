# Sources are found by folder, so a new file needs no entry here.
#
#   src/FOLDER/*.c            library mr_FOLDER, linked only to those that tools/check_layout.py permits
#   src/FOLDER/linux/*.c      part of it on Linux, as windows/*.c are on Windows
#   src/cli/**/*.c            program moraine
#   bench/NAME.c              target bench_NAME, program bench/NAME
#   tests/FOLDER/test_NAME.*  see cmake/tests.cmake
#
# -DMORAINE_GPU_TARGETS=none leaves out the GPU compilers, which take most of a build's time.
cmake_minimum_required(VERSION 3.21)
project(moraine C)

option(MORAINE_TESTS "Build the tests and the simulated GPU" ON)
option(MORAINE_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
option(MORAINE_SANITIZE_THREADS "Build with ThreadSanitizer" OFF)
option(MORAINE_WERROR "Treat warnings as errors" OFF)
set(MORAINE_GPU_TARGETS "auto" CACHE STRING "auto, all, none, or a list such as sm_90;compute_75;gfx1100")
set(MORAINE_KERNELS_FROM "" CACHE PATH "Another build folder of this source, whose kernels are embedded as they are")
set(MORAINE_BUNDLED_LICENSES "" CACHE PATH "For tools/release/linux.sh: the licences of libraries linked statically")

set(CMAKE_C_STANDARD 17)
set(CMAKE_C_STANDARD_REQUIRED ON)
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()

# Code fuses multiplications and additions explicitly, so that results do not depend on the optimiser.
add_compile_options(-Wall -Wextra -ffp-contract=off)
add_compile_definitions(_GNU_SOURCE MR_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
include_directories(include src)
if(MORAINE_TESTS) # which keep their assertions
  add_compile_options(-UNDEBUG)
endif()
if(MORAINE_WERROR)
  add_compile_options(-Werror)
endif()
if(MORAINE_SANITIZE)
  add_compile_options(-O2 -g1 -UNDEBUG -fno-omit-frame-pointer -fsanitize=address,undefined
                      -fno-sanitize-recover=all)
  add_link_options(-fsanitize=address,undefined)
endif()
if(MORAINE_SANITIZE_THREADS)
  add_compile_options(-O1 -g1 -UNDEBUG -fsanitize=thread $<$<C_COMPILER_ID:GNU>:-Wno-tsan>)
  add_link_options(-fsanitize=thread)
endif()

find_package(Threads REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(hwloc REQUIRED IMPORTED_TARGET hwloc)
pkg_check_modules(json REQUIRED IMPORTED_TARGET json-c)
pkg_check_modules(pcre2 REQUIRED IMPORTED_TARGET libpcre2-8)
pkg_check_modules(utf8proc REQUIRED IMPORTED_TARGET libutf8proc)
pkg_check_modules(zstd REQUIRED IMPORTED_TARGET libzstd)
pkg_check_modules(curl REQUIRED IMPORTED_TARGET libcurl)
pkg_check_modules(httpd REQUIRED IMPORTED_TARGET libmicrohttpd)
pkg_check_modules(xxhash REQUIRED IMPORTED_TARGET libxxhash)
pkg_check_modules(pictures REQUIRED IMPORTED_TARGET libjpeg libpng libwebp)
find_package(GIF 5.2 REQUIRED) # giflib has no pkg-config file of its own
pkg_check_modules(edit IMPORTED_TARGET libedit)

include(cmake/library.cmake)
if(MORAINE_KERNELS_FROM)
  if(MORAINE_TESTS)
    message(FATAL_ERROR "The tests compile kernels of their own: give MORAINE_KERNELS_FROM with -DMORAINE_TESTS=OFF")
  endif()
  add_library(kernels_embedded OBJECT ${MORAINE_KERNELS_FROM}/kernels/images.c)
  mr_whole_library(mr_kernels kernels_embedded)
else()
  include(cmake/kernels.cmake)
endif()
include(cmake/${MR_SYSTEM}.cmake)

set(sha256_source ${PROJECT_SOURCE_DIR}/src/base/${MR_SYSTEM}/sha256.c)
mr_library(base FOLDERS src/base EXCEPT ${sha256_source} USES PkgConfig::hwloc Threads::Threads ${MR_SYSTEM_LIBRARIES})
mr_library(sha256 SOURCES ${sha256_source} USES ${MR_CRYPTO_LIBRARY})
mr_library(json FOLDERS src/json USES mr_base PkgConfig::json)
mr_library(format FOLDERS src/format USES mr_base PkgConfig::pcre2 PkgConfig::utf8proc)
mr_library(picture FOLDERS src/picture USES mr_base PkgConfig::pictures GIF::GIF)
mr_library(device FOLDERS src/device USES mr_base PkgConfig::zstd)
mr_library(backend FOLDERS src/backend src/backend/cpu USES mr_format)
mr_library(gpu FOLDERS src/backend/gpu USES mr_backend mr_device mr_kernels)
mr_library(experts FOLDERS src/experts src/experts/policy USES mr_gpu)
mr_library(model FOLDERS src/model USES mr_backend)
mr_library(selftest FOLDERS src/selftest USES mr_model mr_gpu)
mr_library(sampling FOLDERS src/sampling USES mr_model)
mr_library(speculative FOLDERS src/speculative USES mr_backend)
mr_library(prefix_cache FOLDERS src/prefix_cache USES mr_model mr_speculative PkgConfig::xxhash)
mr_library(plan FOLDERS src/plan USES mr_prefix_cache mr_experts)
mr_library(machine FOLDERS src/machine USES mr_selftest)
mr_library(engine FOLDERS src/engine USES mr_machine mr_plan mr_sampling mr_picture mr_sha256)
mr_library(grammar FOLDERS src/grammar USES mr_json mr_engine PkgConfig::pcre2)
mr_library(chat FOLDERS src/chat USES mr_grammar mr_engine)
mr_library(hub FOLDERS src/hub USES mr_json mr_format PkgConfig::curl mr_sha256)
mr_library(server FOLDERS src/server src/server/api USES mr_chat PkgConfig::httpd mr_sha256)

# Watching every weight that is read would leave a test time for only a few answers.
if(MORAINE_SANITIZE_THREADS)
  target_compile_options(mr_backend PRIVATE -O2 -fno-sanitize=thread)
  target_compile_options(mr_format PRIVATE -O2 -fno-sanitize=thread)
endif()

file(GLOB builtin_model CONFIGURE_DEPENDS models/pico/*.gguf)
set_source_files_properties(src/model/builtin.c PROPERTIES OBJECT_DEPENDS "${builtin_model}")
file(GLOB tensor_tables CONFIGURE_DEPENDS models/tables/*.json models/tables/releases/*.json)
set_source_files_properties(src/hub/tables.c PROPERTIES OBJECT_DEPENDS "${tensor_tables}")

mr_sources(cli_sources src/cli src/cli/bench src/cli/bench/remote src/cli/commands src/cli/session src/cli/options
           src/cli/io)
add_executable(moraine ${cli_sources} ${MR_PROGRAM_RESOURCES})
target_link_libraries(moraine PRIVATE mr_server mr_hub)
if(edit_FOUND)
  target_compile_definitions(moraine PRIVATE MR_HAVE_LIBEDIT)
  target_link_libraries(moraine PRIVATE PkgConfig::edit)
endif()

mr_sources(bench_sources bench)
foreach(source IN LISTS bench_sources)
  cmake_path(GET source STEM name)
  add_executable(bench_${name} ${source})
  target_link_libraries(bench_${name} PRIVATE mr_engine PkgConfig::json)
  set_target_properties(bench_${name} PROPERTIES OUTPUT_NAME ${name} RUNTIME_OUTPUT_DIRECTORY bench)
endforeach()

include(cmake/web.cmake)
include(cmake/example.cmake)
if(NOT WIN32)
  include(cmake/install.cmake)
endif()

if(MORAINE_TESTS)
  enable_language(CXX)
  enable_testing()
  include(cmake/tests.cmake)
endif()
