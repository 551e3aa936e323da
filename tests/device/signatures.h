// Compares the calls of a driver table with a vendor's own declarations.
#ifndef MR_TESTS_DEVICE_SIGNATURES_H
#define MR_TESTS_DEVICE_SIGNATURES_H

#include <cstdint>
#include <type_traits>

// Passed alike: integers of one size, or pointers to things that are. Handles are void pointers here, and
// addresses on the GPU, which HIP has as void pointers, are integers.
template <typename Ours, typename Theirs>
constexpr bool alike() {
    if constexpr (std::is_pointer_v<Ours> && std::is_pointer_v<Theirs>)
        return alike<std::remove_pointer_t<Ours>, std::remove_pointer_t<Theirs>>();
    else if constexpr (std::is_void_v<Ours> || std::is_void_v<Theirs>)
        return std::is_void_v<Ours> && (std::is_void_v<Theirs> || std::is_class_v<Theirs>);
    else if constexpr (std::is_same_v<Theirs, void *>)
        return std::is_same_v<Ours, uint64_t>;
    else
        return sizeof(Ours) == sizeof(Theirs) && std::is_pointer_v<Ours> == std::is_pointer_v<Theirs> &&
               std::is_floating_point_v<Ours> == std::is_floating_point_v<Theirs>;
}

template <typename OurResult, typename... Ours, typename TheirResult, typename... Theirs>
constexpr bool same_call(OurResult (*)(Ours...), TheirResult (*)(Theirs...)) {
    return alike<OurResult, TheirResult>() && (alike<Ours, Theirs>() && ...);
}

#endif
