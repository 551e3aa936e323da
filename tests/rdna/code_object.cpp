// Loads a code object's ELF file and finds its kernels' descriptors.
#include "rdna/code_object.h"

#include "rdna/decode.h"

#include <elf.h>

// From llvm-c/Disassembler.h and Target.h, which only LLVM's large development package has.
extern "C" {
void LLVMInitializeAMDGPUTargetInfo();
void LLVMInitializeAMDGPUTargetMC();
void LLVMInitializeAMDGPUDisassembler();
void *LLVMCreateDisasmCPUFeatures(const char *triple, const char *cpu, const char *features, void *info,
                                  int tag, void *get_operand_info, void *look_up_symbol);
size_t LLVMDisasmInstruction(void *context, uint8_t *bytes, uint64_t size, uint64_t address, char *text,
                             size_t text_size);
}

namespace rdna {
namespace {

// One instruction's text, and its length in bytes, which is 0 if it is none.
std::pair<std::string, uint32_t> disassemble(const Kernel &kernel, uint64_t address) {
    static std::mutex mutex;
    static void *context;
    const std::lock_guard lock(mutex);
    if (!context) {
        LLVMInitializeAMDGPUTargetInfo();
        LLVMInitializeAMDGPUTargetMC();
        LLVMInitializeAMDGPUDisassembler();
        // Without real-true16, the high half of v1 would read as v129.
        const char *features = kernel.generation > 10 ? "+wavefrontsize32,+real-true16" : "+wavefrontsize32";
        context = LLVMCreateDisasmCPUFeatures("amdgcn-amd-amdhsa", kernel.target.c_str(), features, nullptr,
                                              0, nullptr, nullptr);
    }
    char text[512] = "";
    const size_t bytes = LLVMDisasmInstruction(context, reinterpret_cast<uint8_t *>(address),
                                               kernel.code.end - address, address, text, sizeof text);
    return {text + (text[0] == '\t'), bytes};
}

void check_registers(const Kernel &kernel, const Instruction &instruction) {
    Operand beyond;
    beyond.kind = Operand::VGPR;
    beyond.index = kernel.vgprs;
    beyond.count = VGPRS - kernel.vgprs;
    RegisterSet absent;
    absent.add(beyond);
    if (absent.overlaps(instruction.touched))
        throw Unknown("a register beyond the descriptor's " + std::to_string(kernel.vgprs));
}

void check_descriptor(const Kernel &kernel) {
    constexpr uint32_t WAVE32 = 1 << 10, NEAREST_EVEN_WITH_SUBNORMALS = 0xf0;
    const KernelDescriptor &descriptor = kernel.descriptor;
    const char *lacking = !(descriptor.properties & WAVE32) ? "waves of 64 lanes"
                          : descriptor.scratch_bytes        ? "scratch memory"
                          : descriptor.preloaded_arguments  ? "preloaded arguments"
                          : (descriptor.rsrc1 >> 12 & 0xff) != NEAREST_EVEN_WITH_SUBNORMALS
                              ? "another floating-point mode"
                              : nullptr;
    if (lacking)
        stop("kernel " + kernel.name + " needs " + lacking);
}

template <class T>
struct Table {
    const T *first, *last;
    const T *begin() const { return first; }
    const T *end() const { return last; }
};

template <class T>
Table<T> table_at(const char *file, size_t offset, size_t count) {
    const T *first = reinterpret_cast<const T *>(file + offset);
    return {first, first + count};
}

} // namespace

void Kernel::decode_all() const {
    check_descriptor(*this);
    for (uint64_t address = code.start; address < code.end;) {
        const auto [text, bytes] = disassemble(*this, address);
        try {
            if (!bytes)
                throw Unknown("the encoding at " + hex(address - code.start));
            check_registers(*this, instructions_.emplace_back(decode(text, generation)));
        } catch (const Unknown &unknown) {
            stop("kernel " + name + " has " + unknown.what() + ", which is not known: `" + text + "`");
        }
        instructions_.back().address = address;
        instructions_.back().bytes = bytes;
        address += bytes;
    }
    Instruction &end = instructions_.emplace_back();
    end.execute = [](Wave &wave, const Instruction &i) { wave.fault(i, "runs past its end"); };
    end.address = code.end;
    by_word_.resize((code.end - code.start) / 4 + 1);
    for (const Instruction &instruction : instructions_)
        by_word_[(instruction.address - code.start) / 4] = &instruction;
}

const std::vector<Instruction> &Kernel::instructions() const {
    std::call_once(decoded_, [this] { decode_all(); });
    return instructions_;
}

CodeObject::CodeObject(const void *file, const std::string &target) {
    const auto *bytes = static_cast<const char *>(file);
    const auto &header = *static_cast<const Elf64_Ehdr *>(file);
    if (std::memcmp(bytes, ELFMAG, SELFMAG) != 0 || header.e_machine != EM_AMDGPU)
        stop("the image is not one of AMD's code objects");
    const auto segments = table_at<Elf64_Phdr>(bytes, header.e_phoff, header.e_phnum);
    for (const Elf64_Phdr &segment : segments) {
        const std::string_view contents(bytes + segment.p_offset, segment.p_filesz);
        if (segment.p_type == PT_NOTE && contents.find("amdhsa--" + target) == std::string_view::npos)
            stop("the code object is not for " + target);
        if (segment.p_type == PT_NOTE && contents.find("hidden_") != std::string_view::npos)
            stop("a kernel needs hidden arguments");
        if (segment.p_type != PT_LOAD)
            continue;
        memory_.resize(std::max(memory_.size(), (segment.p_vaddr + segment.p_memsz) / sizeof(Lanes) + 1));
        contents.copy(reinterpret_cast<char *>(memory_.data()) + segment.p_vaddr, contents.size());
    }

    const auto base = reinterpret_cast<uintptr_t>(memory_.data());
    const auto sections = table_at<Elf64_Shdr>(bytes, header.e_shoff, header.e_shnum);
    for (const Elf64_Shdr &section : sections) {
        if (section.sh_type == SHT_RELA)
            stop("the code object needs relocations");
        if (section.sh_type != SHT_DYNSYM)
            continue;
        const char *names = bytes + sections.first[section.sh_link].sh_offset;
        std::map<std::string, const Elf64_Sym *> symbols;
        for (const auto &symbol :
             table_at<Elf64_Sym>(bytes, section.sh_offset, section.sh_size / sizeof(Elf64_Sym)))
            symbols[names + symbol.st_name] = &symbol;
        for (const auto &[name, symbol] : symbols) {
            const auto described = symbols.find(name + ".kd");
            if (described == symbols.end())
                continue;
            Kernel &kernel = kernels[name];
            kernel.name = name;
            kernel.target = target;
            kernel.generation = std::stoi(target.substr(3, 2));
            const uint64_t descriptor = base + described->second->st_value;
            std::memcpy(&kernel.descriptor, reinterpret_cast<const void *>(descriptor),
                        sizeof kernel.descriptor);
            kernel.vgprs = std::min<uint32_t>(8 * ((kernel.descriptor.rsrc1 & 63) + 1), VGPRS);
            kernel.code.start = descriptor + kernel.descriptor.entry_offset;
            kernel.code.end = kernel.code.start + symbol->st_size;
            kernel.image = {base, base + memory_.size() * sizeof(Lanes)};
        }
    }
}

} // namespace rdna
