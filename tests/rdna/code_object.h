// AMD's code objects: ELF files with a descriptor for each kernel, as LLVM's AMDGPU guide describes them.
#ifndef MR_TESTS_RDNA_CODE_OBJECT_H
#define MR_TESTS_RDNA_CODE_OBJECT_H

#include "rdna/wave.h"

#include <map>
#include <mutex>

namespace rdna {

struct KernelDescriptor {
    uint32_t lds_bytes, scratch_bytes, argument_bytes, reserved0;
    int64_t entry_offset;
    uint8_t reserved1[20];
    uint32_t rsrc3, rsrc1, rsrc2;
    uint16_t properties, preloaded_arguments;
    uint32_t reserved2;
};
static_assert(sizeof(KernelDescriptor) == 64);

struct Kernel {
    std::string name, target;
    int generation = 0; // 10, 11 or 12
    KernelDescriptor descriptor = {};
    uint32_t vgprs = 0; // that a wave is given
    Range code, image;  // the second is the whole code object, which has the kernel's tables

    // Decoded at the first call, which stops the process at an instruction that is not known.
    const std::vector<Instruction> &instructions() const;
    // Null if none starts there.
    const Instruction *instruction_at(uint64_t address) const {
        const uint64_t word = (address - code.start) / 4;
        return word < by_word_.size() ? by_word_[word] : nullptr;
    }

  private:
    void decode_all() const;

    mutable std::once_flag decoded_;
    mutable std::vector<Instruction> instructions_;
    mutable std::vector<const Instruction *> by_word_;
};

class CodeObject {
  public:
    // Stops the process unless `file` is for `target`, and needs only what the interpreter provides.
    CodeObject(const void *file, const std::string &target);

    std::map<std::string, Kernel> kernels;

  private:
    std::vector<Lanes> memory_; // the loaded segments, aligned
};

} // namespace rdna

#endif
