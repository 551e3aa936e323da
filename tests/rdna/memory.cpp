// Loads, stores and atomics: scalar, global, flat and LDS. An address outside every allocation, or outside
// the workgroup's LDS, is a fault.
#include "rdna/decode.h"
#include "rdna/values.h"
#include "rdna/wave.h"

#include <algorithm>
#include <map>

namespace rdna {
namespace {

// The places of a vector instruction's operands in `sources`.
enum { ADDRESS, BASE, DATA, SECOND_DATA };
enum Space { GLOBAL, FLAT, SHARED };
enum Access { LOAD, STORE, ADD };

struct alignas(64) Addresses {
    u64 at[LANES];
};

void *host(u64 address) {
    return reinterpret_cast<void *>(address);
}

// Of `bytes` from each address from `first` to `last`.
bool allowed(const Wave &wave, Access access, u64 first, u64 last, u64 bytes) {
    const std::vector<Range> &ranges = access == LOAD ? wave.dispatch->readable : wave.dispatch->writable;
    return std::any_of(ranges.begin(), ranges.end(),
                       [=](const Range &range) { return range.holds(first, last + bytes - 1); });
}

u64 in_lds(const Wave &wave, const Instruction &i, u64 offset, u64 bytes) {
    const std::vector<uint8_t> &lds = wave.dispatch->lds;
    if (offset + bytes > lds.size())
        wave.fault(i, "reaches byte " + std::to_string(offset + bytes) + " of an LDS of " +
                          std::to_string(lds.size()));
    return reinterpret_cast<uintptr_t>(lds.data()) + offset;
}

void check(const Wave &wave, const Instruction &i, Access access, u64 address, u64 bytes) {
    if (!allowed(wave, access, address, address, bytes))
        wave.fault(i, "reaches " + hex(address) + ", outside every allocation that it may " +
                          (access == LOAD ? "read" : "write"));
}

// Where the host has what each active lane addresses. The others get the first active lane's.
void locate(Wave &wave, const Instruction &i, Space space, Access access, i32 offset, u64 bytes,
            Addresses &to) {
    const Operand &address = i.sources[ADDRESS];
    const Lanes &low = wave.v[address.index], &high = wave.v[address.index + 1];
    const u32 exec = wave.exec();
    if (space == SHARED) {
        EACH_LANE to.at[lane] = static_cast<u32>(low.v[lane] + offset);
    } else if (address.count == 2) {
        EACH_LANE to.at[lane] = (low.v[lane] | u64{high.v[lane]} << 32) + offset;
    } else {
        const u64 base = wave.scalar64(i.sources[BASE]) + offset;
        EACH_LANE to.at[lane] = base + low.v[lane];
    }
    const u64 any = to.at[__builtin_ctz(exec)];
    if (exec != ALL_LANES)
        EACH_LANE to.at[lane] = exec >> lane & 1 ? to.at[lane] : any;
    u64 first = any, last = any;
    EACH_LANE {
        first = std::min(first, to.at[lane]);
        last = std::max(last, to.at[lane]);
    }
    if (space == SHARED) {
        const u64 start = in_lds(wave, i, last, bytes) - last;
        EACH_LANE to.at[lane] += start;
    } else if (!allowed(wave, access, first, last, bytes)) {
        EACH_LANE {
            // A flat address is in the LDS if it is so before the instruction's offset is added.
            if (space == FLAT && (to.at[lane] - offset) >> 32 == LDS_APERTURE >> 32)
                to.at[lane] = in_lds(wave, i, static_cast<u32>(to.at[lane]), bytes);
            else
                check(wave, i, access, to.at[lane], bytes);
        }
    }
}

// Moves WORDS values of type T for each lane, between memory and the registers from `after` on.
template <Access ACCESS, class T, int WORDS>
void transfer(Wave &wave, const Instruction &i, const Addresses &addresses, const Operand &data, int after) {
    const u32 exec = wave.exec();
    Lanes words[WORDS];
    if constexpr (ACCESS == LOAD) {
        EACH_LANE {
            T values[WORDS];
            std::memcpy(values, host(addresses.at[lane]), sizeof values);
            for (int word = 0; word < WORDS; word++)
                words[word].v[lane] = static_cast<u32>(+values[word]);
        }
        for (int word = 0; word < WORDS; word++)
            wave.write(i.result, words[word], after + word);
    } else if constexpr (ACCESS == STORE) {
        const Lanes *from = WORDS == 1 ? &wave.read(data, words[0]) : &wave.v[data.index];
        for (u32 left = exec; left; left &= left - 1) {
            const int lane = __builtin_ctz(left);
            T values[WORDS];
            for (int word = 0; word < WORDS; word++)
                values[word] = static_cast<T>(from[word].v[lane]);
            std::memcpy(host(addresses.at[lane]), values, sizeof values);
        }
    } else {
        EACH_LANE words[0].v[lane] =
            __atomic_fetch_add(static_cast<u32 *>(host(addresses.at[lane])),
                               exec >> lane & 1 ? wave.v[data.index].v[lane] : 0, __ATOMIC_RELAXED);
        if (i.result.kind == Operand::VGPR)
            wave.write(i.result, words[0]);
    }
}

// `numbers` has the offsets, and then the space. LDS instructions may have two PLACES.
template <Access ACCESS, class T, int WORDS = 1, int PLACES = 1>
void access(Wave &wave, const Instruction &i) {
    if (!wave.exec())
        return;
    Addresses addresses[PLACES];
    for (int place = 0; place < PLACES; place++)
        locate(wave, i, static_cast<Space>(i.numbers[2]), ACCESS, i.numbers[place], sizeof(T) * WORDS,
               addresses[place]);
    for (int place = 0; place < PLACES; place++)
        transfer<ACCESS, T, WORDS>(wave, i, addresses[place], i.sources[DATA + place], place * WORDS);
}

template <Access ACCESS>
Execute sized(const std::string &size, bool two_places) {
    static const std::map<std::string_view, Execute> one = {
        {"u8", access<ACCESS, uint8_t>}, {"i8", access<ACCESS, int8_t>},  {"b8", access<ACCESS, uint8_t>},
        {"u16", access<ACCESS, u16>},    {"i16", access<ACCESS, i16>},    {"b16", access<ACCESS, u16>},
        {"b32", access<ACCESS, u32>},    {"b64", access<ACCESS, u32, 2>}, {"b96", access<ACCESS, u32, 3>},
        {"b128", access<ACCESS, u32, 4>}};
    static const std::map<std::string_view, Execute> two = {{"b32", access<ACCESS, u32, 1, 2>},
                                                            {"b64", access<ACCESS, u32, 2, 2>}};
    const auto &table = two_places ? two : one;
    const auto found = table.find(size);
    return found == table.end() ? nullptr : found->second;
}

// Takes `part` out of `name`, and says whether it was there.
bool take_part(std::string &name, std::string_view part) {
    const size_t at = name.find(part);
    if (at != std::string::npos)
        name.erase(at, part.size());
    return at != std::string::npos;
}

// These only say how caches are used.
void take_cache_policy(Syntax &syntax) {
    for (const char *modifier : {"glc", "slc", "dlc", "th", "scope"})
        syntax.take(modifier);
}

// ---- Scalar loads ----

// The hardware drops the low bits of each part of the address, which no kernel means it to.
template <class T>
void load_scalars(Wave &wave, const Instruction &i) {
    const u64 base = wave.scalar64(i.sources[0]);
    const i64 offset = i.sources[1].kind == Operand::SGPR ? i64{wave.scalar(i.sources[1])}
                                                          : static_cast<i32>(i.sources[1].value);
    if ((base | offset | i.numbers[0]) % sizeof(T))
        wave.fault(i, "has a misaligned address");
    const u64 address = base + offset + i.numbers[0];
    check(wave, i, LOAD, address, sizeof(T) * i.result.count);
    for (int word = 0; word < i.result.count; word++)
        wave.s[i.result.index + word] = static_cast<u32>(+static_cast<const T *>(host(address))[word]);
}

bool decode_scalar_load(Syntax &syntax, const std::string &size, Instruction &instruction) {
    static const std::map<std::string_view, Execute> narrow = {{"u8", load_scalars<uint8_t>},
                                                               {"i8", load_scalars<int8_t>},
                                                               {"u16", load_scalars<u16>},
                                                               {"i16", load_scalars<i16>}};
    instruction.execute = size[0] == 'b' ? load_scalars<u32> : narrow.at(size);
    instruction.unit = SMEM;
    instruction.counters = 1 << SCALAR_COUNTER;
    instruction.result = syntax.result(0);
    instruction.sources[0] = syntax.source(1, Type::B64);
    instruction.sources[1] = syntax.source(2);
    instruction.numbers[0] = syntax.take_number("offset");
    take_cache_policy(syntax);
    return true;
}

} // namespace

bool decode_memory(Syntax &syntax, Instruction &instruction) {
    std::string name = syntax.name;
    if (take_part(name, "s_load_") && syntax.name[0] == 's')
        return decode_scalar_load(syntax, name, instruction);
    name = syntax.name;
    const Space space = take_part(name, "ds_") ? SHARED : take_part(name, "flat_") ? FLAT : GLOBAL;
    if (space == GLOBAL && !take_part(name, "global_"))
        return false;
    const bool high = take_part(name, "_hi"), half = take_part(name, "_d16");
    const bool two_places = take_part(name, "_2addr"), stride64 = take_part(name, "_stride64");

    const Access kind = take_part(name, "load_") ? LOAD : take_part(name, "store_") ? STORE : ADD;
    const bool adds = name == "atomic_add_u32" || name == "add_u32" || name == "add_rtn_u32";
    instruction.execute = kind == LOAD    ? sized<LOAD>(name, two_places)
                          : kind == STORE ? sized<STORE>(name, two_places)
                          : adds          ? access<ADD, u32>
                                          : nullptr;
    if (!instruction.execute)
        return false;

    // The operands are [result,] address, [data, [second data,]] and, of a global instruction, the base.
    const size_t data = kind == LOAD ? 0 : two_places ? 2 : 1;
    const bool returns = syntax.operand_count() > 1 + data + (space == GLOBAL);
    size_t place = 0;
    if (returns)
        instruction.result = syntax.result(place++);
    instruction.sources[ADDRESS] = syntax.source(place++);
    for (size_t i = 0; i < data; i++)
        instruction.sources[DATA + i] = syntax.source(place++);
    if (space == GLOBAL)
        instruction.sources[BASE] = syntax.source(place, Type::B64);
    if (half || (kind == STORE && (name == "b8" || name == "b16"))) {
        Operand &operand = returns ? instruction.result : instruction.sources[DATA];
        operand.shift = high ? 16 : 0;
        operand.bits = 16;
        operand.preserve = true;
    }

    const i32 step = (name == "b64" ? 8 : 4) * (stride64 ? 64 : 1);
    instruction.numbers = {two_places ? step * syntax.take_number("offset0") : syntax.take_number("offset"),
                           two_places ? step * syntax.take_number("offset1") : 0, space};
    take_cache_policy(syntax);
    instruction.unit = space == SHARED ? LDS : VMEM;
    instruction.counters = (space != SHARED && returns) << LOAD_COUNTER | (space != GLOBAL) << LDS_COUNTER;
    return true;
}

} // namespace rdna
