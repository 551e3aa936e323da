/* Has both hazards for which gfx12 requires s_wait_alu. The scalar unit writes `i`, which the vector unit has read
 * (LLVM pull request 100067), and the vector unit writes a carry that it reads next (118750). */
extern "C" __attribute__((global)) void probe(long *out, int count, long step) {
    long value = __builtin_amdgcn_workitem_id_x();
#pragma nounroll
    for (int i = 0; i < count; i++)
        value = (value < step ? value + step : value >> 1) ^ i;
    out[value] = value;
}
