// Parses the disassembler's text into a mnemonic, operands and modifiers.
#include "rdna/syntax.h"

#include "sim/floats.h"

#include <algorithm>
#include <cstdlib>
#include <map>

namespace rdna {
namespace {

bool remove_prefix(std::string_view &text, std::string_view prefix) {
    const bool found = text.substr(0, prefix.size()) == prefix;
    text.remove_prefix(found ? prefix.size() : 0);
    return found;
}

bool remove_suffix(std::string_view &text, std::string_view suffix) {
    const bool found = text.size() >= suffix.size() && text.substr(text.size() - suffix.size()) == suffix;
    text.remove_suffix(found ? suffix.size() : 0);
    return found;
}

bool unwrap(std::string_view &text, std::string_view open, std::string_view close) {
    return remove_prefix(text, open) && remove_suffix(text, close);
}

// gfx11 renamed many of gfx10's instructions, and gfx12 some of gfx11's. Each row replaces a part of a name.
std::string common_name(std::string_view mnemonic, int generation) {
    using Rename = std::pair<const char *, const char *>;
    static const std::vector<Rename> gfx10 = {
        {"dwordx16", "b512"},
        {"dwordx8", "b256"},
        {"dwordx4", "b128"},
        {"dwordx3", "b96"},
        {"dwordx2", "b64"},
        {"dword", "b32"},
        {"load_short_d16_hi", "load_u16_d16_hi"},
        {"load_short_d16", "load_u16_d16"},
        {"load_ubyte", "load_u8"},
        {"load_sbyte", "load_i8"},
        {"load_ushort", "load_u16"},
        {"load_sshort", "load_i16"},
        {"store_byte", "store_b8"},
        {"store_short", "store_b16"},
        {"atomic_add", "atomic_add_u32"},
        {"ds_read", "ds_load"},
        {"ds_write", "ds_store"},
        {"2st64_", "_2addr_stride64_"},
        {"load2_", "load_2addr_"},
        {"store2_", "store_2addr_"},
        {"andn1", "and_not0"},
        {"andn2", "and_not1"},
        {"orn2", "or_not1"},
        {"s_ff1_i32", "s_ctz_i32"},
        {"s_flbit_i32_b", "s_clz_i32_u"},
        {"v_ffbh_u32", "v_clz_i32_u32"},
        {"v_ffbl_b32", "v_ctz_i32_b32"},
        {"v_dot2c_", "v_dot2acc_"},
    };
    static const std::vector<Rename> gfx12 = {
        {"s_add_co_ci_", "s_addc_"},
        {"s_sub_co_ci_", "s_subb_"},
        {"s_add_co_", "s_add_"},
        {"s_sub_co_", "s_sub_"},
        {"s_addk_co_", "s_addk_"},
        {"v_mad_co_", "v_mad_"},
        {"_num_f", "_f"},
    };
    remove_suffix(mnemonic, "_dpp") || remove_suffix(mnemonic, "_sdwa");
    remove_suffix(mnemonic, "_e32") || remove_suffix(mnemonic, "_e64");
    std::string name(mnemonic);
    if (generation != 11)
        for (const auto &[part, common] : generation == 10 ? gfx10 : gfx12)
            if (size_t at = name.find(part); at != std::string::npos)
                name.replace(at, std::string_view(part).size(), common);
    if (name.rfind("v_dual_", 0) == 0)
        name.erase(2, std::string_view("dual_").size());
    return name;
}

// Cuts at the commas and spaces that are outside all brackets.
std::vector<std::string_view> words_of(std::string_view text) {
    std::vector<std::string_view> words;
    size_t start = 0;
    int depth = 0;
    for (size_t at = 0; at <= text.size(); at++) {
        const char c = at < text.size() ? text[at] : ' ';
        depth += (c == '[' || c == '(') - (c == ']' || c == ')');
        if (depth || (c != ' ' && c != ',' && c != '\t'))
            continue;
        if (at > start)
            words.push_back(text.substr(start, at - start));
        start = at + 1;
    }
    return words;
}

bool is_digit(char c) {
    return c >= '0' && c <= '9';
}

// v3, v3.h, s[4:7], ttmp9 or a register with a name.
std::optional<Operand> parse_register(std::string_view text) {
    static const std::map<std::string_view, uint16_t> named = {
        {"vcc_lo", VCC}, {"vcc_hi", VCC + 1},   {"vcc", VCC}, {"exec_lo", EXEC},
        {"exec", EXEC},  {"exec_hi", EXEC + 1}, {"m0", M0}};
    Operand operand;
    operand.kind = Operand::SGPR;
    if (auto found = named.find(text); found != named.end()) {
        operand.index = found->second;
        operand.count = text == "vcc" || text == "exec" ? 2 : 1;
        return operand;
    }
    if (remove_prefix(text, "v"))
        operand.kind = Operand::VGPR;
    else if (remove_prefix(text, "ttmp"))
        operand.index = TTMP;
    else if (!remove_prefix(text, "s"))
        return std::nullopt;
    const bool range = remove_prefix(text, "[");
    if (text.empty() || !is_digit(text[0]))
        return std::nullopt;
    const std::string digits(text);
    char *end = nullptr;
    const auto first = static_cast<uint16_t>(std::strtoul(digits.c_str(), &end, 10));
    operand.index += first;
    if (range)
        operand.count = static_cast<uint16_t>(std::strtoul(end + 1, nullptr, 10) - first + 1);
    if (*end == '.') {
        operand.shift = end[1] == 'h' ? 16 : 0;
        operand.bits = 16;
    }
    return operand;
}

// A literal has 32 bits, which only a signed 64-bit operand extends with their sign. An inline integer is
// always signed, and an inline float has the operand's width.
uint64_t parse_constant(const std::string &text, Type type) {
    if (text == "null" || text == "off")
        return 0;
    if (text == "src_shared_base")
        return type == Type::B64 ? LDS_APERTURE : 0;
    if (!is_digit(text[text[0] == '-']))
        throw Unknown("the operand " + text);
    if (text.find('.') != std::string::npos) {
        const double number = std::strtod(text.c_str(), nullptr);
        if (type == Type::B64 || type == Type::I64)
            return __builtin_bit_cast(uint64_t, number);
        return type == Type::F16 ? sim::to_f16(static_cast<float>(number))
                                 : sim::to_bits(static_cast<float>(number));
    }
    const uint64_t value = std::strtoull(text.c_str(), nullptr, 0);
    return type == Type::I64 && value <= UINT32_MAX ? static_cast<uint64_t>(static_cast<int32_t>(value))
                                                    : value;
}

bool is_modifier(std::string_view word) {
    if (word[0] < 'a' || word[0] > 'z' || parse_register(word))
        return false;
    for (const char *start : {"null", "src_", "neg(", "sext(", "lit(", "sendmsg("})
        if (remove_prefix(word, start))
            return false;
    return word != "off";
}

} // namespace

Syntax::Syntax(std::string_view text, int generation) : generation(generation) {
    const std::vector<std::string_view> words = words_of(text);
    name = common_name(words.at(0), generation);
    for (size_t i = 1; i < words.size(); i++) {
        std::string_view word = words[i];
        if (!is_modifier(word)) {
            operands_.emplace_back(word);
            continue;
        }
        remove_suffix(word, ")");
        const size_t cut = std::min(word.find_first_of(":("), word.size());
        modifiers_.emplace_back(word.substr(0, cut), word.substr(std::min(cut + 1, word.size())));
    }
}

Operand Syntax::source(size_t i, Type type) const {
    if (i >= operands_.size())
        throw Unknown("a form with so few operands");
    std::string_view text = operands_[i];
    const bool negative_number = text[0] == '-' && is_digit(text[1]);
    const bool negate = unwrap(text, "neg(", ")") || (!negative_number && remove_prefix(text, "-"));
    const bool absolute = unwrap(text, "|", "|"), sign_extend = unwrap(text, "sext(", ")");
    unwrap(text, "lit(", ")");

    Operand operand;
    if (auto named = parse_register(text)) {
        operand = *named;
    } else {
        operand.kind = Operand::CONSTANT;
        operand.value = parse_constant(std::string(text), type);
    }
    const uint32_t sign = type == Type::F16 || type == Type::B16 ? 0x8000 : 0x80000000;
    operand.keep = absolute ? ~sign : ~0U;
    operand.flip = negate ? sign : 0;
    operand.sign_extend = sign_extend;
    return operand;
}

Operand Syntax::result(size_t i) const {
    Operand operand = source(i);
    if (operand.kind == Operand::CONSTANT) {
        operand.kind = Operand::SGPR;
        operand.index = DISCARDED;
    }
    operand.preserve = operand.bits < 32;
    return operand;
}

std::optional<std::string> Syntax::take(std::string_view modifier) {
    const auto found = std::find_if(modifiers_.begin(), modifiers_.end(),
                                    [&](const auto &one) { return one.first == modifier; });
    if (found == modifiers_.end())
        return std::nullopt;
    std::string value = std::move(found->second);
    modifiers_.erase(found);
    return value;
}

int32_t Syntax::take_number(std::string_view modifier, int32_t absent) {
    const auto value = take(modifier);
    return value ? static_cast<int32_t>(std::strtol(value->c_str(), nullptr, 0)) : absent;
}

uint32_t Syntax::take_bits(std::string_view modifier, uint32_t absent) {
    const auto value = take(modifier);
    if (!value)
        return absent;
    uint32_t bits = 0, place = 0;
    for (int number : numbers_of(*value))
        bits |= static_cast<uint32_t>(number) << place++;
    return bits;
}

void Syntax::finish() const {
    if (!modifiers_.empty())
        throw Unknown("the modifier " + modifiers_[0].first + " of " + name);
}

std::vector<int> numbers_of(const std::string &list) {
    std::vector<int> numbers;
    for (char c : list)
        if (is_digit(c))
            numbers.push_back(c - '0');
    return numbers;
}

} // namespace rdna
