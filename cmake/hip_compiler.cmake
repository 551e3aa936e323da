# Chooses the clang that compiles AMD's kernels: the one that -DMR_HIP_CLANG=PATH names, or else the newest that is
# suitable. Sets:
#
#   MR_HIP_CLANG    the compiler, if there is one
#   MR_HIP_FLAGS    what makes clang build AMD's device code without any ROCm package
#   MR_HIP_MAJOR    its major version
#   MR_HIP_RELEASE  the first line of its --version
#   MR_HIP_WAITS    whether it emits the hazard waits that gfx12 requires
#   MR_HIP_TESTED   whether it is a release whose machine code CI runs

set(MR_TESTED_CLANGS 19 22)
# Code objects of version 4 load in every HIP from 5.7 on.
set(MR_HIP_FLAGS -x hip --cuda-device-only -nogpulib -nogpuinc --no-gpu-bundle-output -mcode-object-version=4)

# Sets `major`, `release`, `waits` and `tested`. `major` is 0 for a compiler that cannot link AMD's code, or is older
# than 19: those lack gfx12, and truncate to bf16.
function(mr_examine_clang clang)
  set(probe ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/hip_probe.hip)
  set(compile ${clang} ${MR_HIP_FLAGS} --offload-arch=gfx1201 -O3 ${probe})
  set(major 0 PARENT_SCOPE)
  execute_process(COMMAND ${clang} --version OUTPUT_VARIABLE banner ERROR_QUIET)
  if(NOT banner MATCHES "^[^\n]*clang version ([0-9]+)[^\n]*" OR CMAKE_MATCH_1 LESS 19)
    return()
  endif()
  set(release ${CMAKE_MATCH_0})
  set(version ${CMAKE_MATCH_1})
  file(MAKE_DIRECTORY ${CMAKE_BINARY_DIR}/CMakeFiles)
  execute_process(COMMAND ${compile} -o ${CMAKE_BINARY_DIR}/CMakeFiles/hip_probe
                  RESULT_VARIABLE failed OUTPUT_QUIET ERROR_QUIET)
  if(failed)
    return()
  endif()
  set(major ${version} PARENT_SCOPE)
  set(release ${release} PARENT_SCOPE)

  # Older releases print a wait's operand as a mask: bit 0 is clear for sa_sdst, and bit 1 for va_vcc.
  execute_process(COMMAND ${compile} -S -o - OUTPUT_VARIABLE assembly ERROR_QUIET)
  set(waits FALSE PARENT_SCOPE)
  if(assembly MATCHES "s_wait_alu[^\n]*(sa_sdst|0xf..[ce]\n)"
     AND assembly MATCHES "s_wait_alu[^\n]*(va_vcc|0xf..[cd]\n)")
    set(waits TRUE PARENT_SCOPE)
  endif()

  # LLVM's releases are numbered from N.1. Vendors' forks bear their own name, or the N.0 of the main branch.
  set(tested FALSE PARENT_SCOPE)
  if(version IN_LIST MR_TESTED_CLANGS AND release MATCHES "^(Debian |Ubuntu )?clang version [0-9]+\\.[1-9]\\.[0-9]+( |$)")
    set(tested TRUE PARENT_SCOPE)
  endif()
endfunction()

# Each clang++ and clang++-N on the path and in ROCm's folders. A build configures again when these change, or the
# linkers beside them.
function(mr_installed_clangs result)
  cmake_path(CONVERT "$ENV{PATH}" TO_CMAKE_PATH_LIST folders NORMALIZE)
  list(FILTER folders INCLUDE REGEX "^/")
  set(MR_ROCM_FOLDER /opt/rocm CACHE PATH "Where ROCm is, unless ROCM_PATH says otherwise")
  foreach(rocm $ENV{ROCM_PATH} ${MR_ROCM_FOLDER})
    list(APPEND folders ${rocm}/llvm/bin ${rocm}/core-*/lib/llvm/bin)
  endforeach()
  list(REMOVE_DUPLICATES folders)
  if(NOT CMAKE_SCRIPT_MODE_FILE)
    set(watch CONFIGURE_DEPENDS)
  endif()
  set(clangs)
  foreach(folder IN LISTS folders)
    file(GLOB programs ${watch} ${folder}/clang++* ${folder}/ld.lld*)
    list(FILTER programs INCLUDE REGEX "/clang\\+\\+(-[0-9]+)?$")
    list(APPEND clangs ${programs})
  endforeach()
  set(${result} ${clangs} PARENT_SCOPE)
endfunction()

# One with the waits comes first, then the newest, then one that is tested.
function(mr_best_clang result)
  mr_installed_clangs(clangs)
  set(best "")
  set(best_rank 0)
  set(seen)
  foreach(clang IN LISTS clangs)
    file(REAL_PATH ${clang} file)
    cmake_path(GET clang FILENAME name) # which is all that tells the links to ccache apart
    if("${file}/${name}" IN_LIST seen)
      continue()
    endif()
    list(APPEND seen ${file}/${name})
    mr_examine_clang(${clang})
    if(major)
      string(REPLACE TRUE 1 rank "${waits}.${major}.${tested}")
      string(REPLACE FALSE 0 rank ${rank})
      if(rank VERSION_GREATER best_rank)
        set(best ${clang})
        set(best_rank ${rank})
      endif()
    endif()
  endforeach()
  set(${result} "${best}" PARENT_SCOPE)
endfunction()

function(mr_choose_hip_clang)
  # -D replaces a cache entry's description, so an entry that still has this one was chosen here, and is chosen anew.
  set(description "The compiler of AMD's kernels")
  get_property(cached CACHE MR_HIP_CLANG PROPERTY HELPSTRING)
  if(NOT MR_HIP_CLANG OR cached STREQUAL description)
    mr_best_clang(best)
    set(MR_HIP_CLANG "${best}" CACHE FILEPATH ${description} FORCE)
  endif()
  if(MR_HIP_CLANG)
    mr_examine_clang(${MR_HIP_CLANG})
    if(NOT major)
      message(FATAL_ERROR "MR_HIP_CLANG is ${MR_HIP_CLANG}, which cannot build AMD's kernels. Name a clang++ that is 19 "
                          "or later and has its lld, or pass -DMR_HIP_CLANG= to have one chosen.")
    endif()
    set(MR_HIP_MAJOR ${major} PARENT_SCOPE)
    set(MR_HIP_RELEASE ${release} PARENT_SCOPE)
    set(MR_HIP_WAITS ${waits} PARENT_SCOPE)
    set(MR_HIP_TESTED ${tested} PARENT_SCOPE)
  endif()
endfunction()
mr_choose_hip_clang()
