# What src/base/linux/ links.
pkg_check_modules(crypto REQUIRED IMPORTED_TARGET libcrypto)
set(MR_CRYPTO_LIBRARY PkgConfig::crypto)
set(MR_SYSTEM_LIBRARIES m ${CMAKE_DL_LIBS})
