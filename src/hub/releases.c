/* The built-in catalog. Sizes and hashes are those of the Hugging Face Hub's LFS pointers, as Strata's model
 * tables quote them. Revisions are pinned because publishers replace files under the same name. */
#include "hub/catalog.h"

#include "base/numbers.h"

#define CODER "ISTA-DASLab/Qwen3.8-Flash-Next-GSQ-RCO-Coder-GGUF", "5348543e0147355ac9cbcb031184a3546350988e"
#define ISTA "ISTA-DASLab/Qwen3.8-Flash-Next-GSQ-RCO-GGUF", "ed59f92082b1e93c0e96d60a8b11aab089b52f09"
#define SWIFT "ukisai/Swift-1.5-Qwen3.8-Flash-Next-GSQ-RCO-GGUF", "99bb8f7f95c7aa7b24a36a7786a4f657b30f5d3d"
#define UNSLOTH "unsloth/Qwen3.8-Flash-Next-GGUF", "38bb39ee97821de2c9009abb7e93950eec396e66"
#define UNSLOTH_V31 "unsloth/Qwen3.8-Flash-Next-GGUF", "d96201194f103c906994f283f504209dc8d2a10c"
#define QWEN36 "unsloth/Qwen3.6-35B-A3B-MTP-GGUF", "5bc3e238d916f48a861bac2f8a1990a0e9b7e98d"

#define MTP                                                                                                  \
    UNSLOTH, "MTP/mtp-Qwen3.8-Flash-Next-shared-Q4_K_M.gguf", 1907151936,                                    \
        "f521868a9e143718bef513772f6e04d9642551e362cf2439636d2abdbd149dfc"
#define VISION                                                                                               \
    ISTA, "mmproj-Qwen3.8-Flash-Next-BF16.gguf", 907543008,                                                  \
        "b1a82259702816a5330d7bd7607cd9676b11780e79ff7348c21103ff3ce49bd0"
#define SWIFT_VISION                                                                                         \
    SWIFT, "mmproj-Swift-Qwen3.8-Flash-Next-BF16.gguf", 907543520,                                           \
        "cd1140f4abba943ce8d9fa92fed8407e389954d26907efde7b72153c75bd8a60"
#define QWEN36_VISION                                                                                        \
    QWEN36, "mmproj-F16.gguf", 899283584, "71f3cbc1f7cc0f30d09d41cfa924c0060827ebc33bf15ace7e86661e856f0160"

#define QWEN_LICENCE "Qwen Community License 1.0"
#define SWIFT_LICENCE QWEN_LICENCE " and Swift Open License 1.0"

static const mr_hub_file q2_0[] = {
    {ISTA, "Q2_0/Qwen3.8-Flash-Next-GSQ-RCO-Q2_0-00001-of-00002.gguf", 37623740192,
     "69820c02ec7d0b45ef2ebb19d6620299db749fe2aded7f39f93c6b88b199b720"},
    {ISTA, "Q2_0/Qwen3.8-Flash-Next-GSQ-RCO-Q2_0-00002-of-00002.gguf", 28800138432,
     "316b46f3a2dbd68c900f43136ab9449f9dcc3725dfd8c794847c204bc161e113"},
    {MTP},
    {VISION},
};
static const mr_hub_file iq2_xs[] = {
    {ISTA, "IQ2_XS/Qwen3.8-Flash-Next-GSQ-RCO-IQ2_XS-00001-of-00002.gguf", 39225954592,
     "92cee27ae5bbadcd732416a0f7a7f0acc092399dbbe8f5a5efa707c2ec0a49d7"},
    {ISTA, "IQ2_XS/Qwen3.8-Flash-Next-GSQ-RCO-IQ2_XS-00002-of-00002.gguf", 28800138432,
     "316b46f3a2dbd68c900f43136ab9449f9dcc3725dfd8c794847c204bc161e113"},
    {MTP},
    {VISION},
};
static const mr_hub_file iq3_xxs[] = {
    {ISTA, "IQ3_XXS/Qwen3.8-Flash-Next-GSQ-RCO-IQ3_XXS-00001-of-00002.gguf", 47039860096,
     "219ea929900dfa9ef091f3aa473fdba6874b65fcb36526d7d851ac9e95856d15"},
    {ISTA, "IQ3_XXS/Qwen3.8-Flash-Next-GSQ-RCO-IQ3_XXS-00002-of-00002.gguf", 28800138432,
     "316b46f3a2dbd68c900f43136ab9449f9dcc3725dfd8c794847c204bc161e113"},
    {MTP},
    {VISION},
};
static const mr_hub_file iq3_s[] = {
    {ISTA, "IQ3_S/Qwen3.8-Flash-Next-GSQ-RCO-IQ3_S-00001-of-00002.gguf", 54817524224,
     "4c1eb2ceb4915e1192f4f386021897bde56a97f40a0bb78bb86465e0f7d2aca3"},
    {ISTA, "IQ3_S/Qwen3.8-Flash-Next-GSQ-RCO-IQ3_S-00002-of-00002.gguf", 28800138432,
     "316b46f3a2dbd68c900f43136ab9449f9dcc3725dfd8c794847c204bc161e113"},
    {MTP},
    {VISION},
};
static const mr_hub_file coder_iq1_m[] = {
    {CODER, "IQ1_M/Qwen3.8-Flash-Next-GSQ-RCO-IQ1_M-00001-of-00002.gguf", 29608446496,
     "e11083ba855e7666b48ea3f2db6a9c3a20c18751a012cc24f948de91b7087fad"},
    {CODER, "IQ1_M/Qwen3.8-Flash-Next-GSQ-RCO-IQ1_M-00002-of-00002.gguf", 28800138432,
     "316b46f3a2dbd68c900f43136ab9449f9dcc3725dfd8c794847c204bc161e113"},
    {MTP},
    {VISION},
};
static const mr_hub_file swift_q2_0[] = {
    {SWIFT, "Swift-Qwen3.8-Flash-Next-GSQ-RCO-Q2_0-00001-of-00002.gguf", 39799117984,
     "79e2a3873f1b05df835a1a191b20f2e74b9e12df949cd89861d17d98b6ef9678"},
    {SWIFT, "Swift-Qwen3.8-Flash-Next-GSQ-RCO-Q2_0-00002-of-00002.gguf", 26750834816,
     "ef3bb04fb4e14f04624abd8acf25faf1603594a034050b048df85ec152ad5ae0"},
    {MTP},
    {SWIFT_VISION},
};
static const mr_hub_file swift_iq2_xs[] = {
    {SWIFT, "Swift-Qwen3.8-Flash-Next-GSQ-RCO-IQ2_XS-00001-of-00002.gguf", 39788473344,
     "ca3b302d3d1eb6eddce3ea4acc79854e6cc5fdc0583e374a6a8b6bb67327743b"},
    {SWIFT, "Swift-Qwen3.8-Flash-Next-GSQ-RCO-IQ2_XS-00002-of-00002.gguf", 28363693824,
     "e4996a6de18fd49c58d9a0040fcfd73787db6407c51973f29884bee7b14c9dbb"},
    {MTP},
    {SWIFT_VISION},
};
static const mr_hub_file swift_iq3_xxs[] = {
    {SWIFT, "Swift-Qwen3.8-Flash-Next-GSQ-RCO-IQ3_XXS-00001-of-00002.gguf", 39785790560,
     "3bddaa667c750f63baca766df9433e1afd35a139f401c5ca5e7ff560ceff3d23"},
    {SWIFT, "Swift-Qwen3.8-Flash-Next-GSQ-RCO-IQ3_XXS-00002-of-00002.gguf", 36180282560,
     "b0b15f782af71eb471909d2f3313b2927c324962f86c084325c247cd411a0160"},
    {MTP},
    {SWIFT_VISION},
};
static const mr_hub_file swift_iq3_s[] = {
    {SWIFT, "Swift-Qwen3.8-Flash-Next-GSQ-RCO-IQ3_S-00001-of-00002.gguf", 44900816736,
     "46cb3996cd1a17fe8bc5ae1f9bb16869480de5a03f17f868d6047a20a46edd3b"},
    {SWIFT, "Swift-Qwen3.8-Flash-Next-GSQ-RCO-IQ3_S-00002-of-00002.gguf", 38842920384,
     "70ce6fb48a94fe34bd7e9a53a526be68066c64b5a5077cdc82fb31350b66b608"},
    {MTP},
    {SWIFT_VISION},
};
static const mr_hub_file ud_iq4_xs[] = {
    {UNSLOTH, "UD-IQ4_XS/Qwen3.8-Flash-Next-UD-IQ4_XS-00001-of-00003.gguf", 10946624,
     "5ce89370720f8bf90890f439361282104c1aa1482d4013bb9a50923e758e71a4"},
    {UNSLOTH, "UD-IQ4_XS/Qwen3.8-Flash-Next-UD-IQ4_XS-00002-of-00003.gguf", 49835229856,
     "577a38a2392b40ca2193cea502e1d92f60b8cd370675d308e0ec21885d9daaa7"},
    {UNSLOTH, "UD-IQ4_XS/Qwen3.8-Flash-Next-UD-IQ4_XS-00003-of-00003.gguf", 43836407744,
     "d4634e6d84f0ebb0940be15c90d3790bf6464e3dea3a1cddc567dc0e83ad8833"},
    {MTP},
    {VISION},
};
static const mr_hub_file ud_q4_k_xl[] = {
    {UNSLOTH, "UD-Q4_K_XL/Qwen3.8-Flash-Next-UD-Q4_K_XL-00001-of-00004.gguf", 10946624,
     "4448186216b3af4cc558bbce2c3213f01608f8f8b2e5267a9767971dd3ec8082"},
    {UNSLOTH, "UD-Q4_K_XL/Qwen3.8-Flash-Next-UD-Q4_K_XL-00002-of-00004.gguf", 49859583136,
     "3f342f1c1580473f1ee94ddd5b28206e8c07a70fa1a366f59d1d6c922919a6c9"},
    {UNSLOTH, "UD-Q4_K_XL/Qwen3.8-Flash-Next-UD-Q4_K_XL-00003-of-00004.gguf", 49376141504,
     "56758f40269cad5cd9b0d3d6fbae0f40f6d5be6de49e4ab392dbe83157d9cbd3"},
    {UNSLOTH, "UD-Q4_K_XL/Qwen3.8-Flash-Next-UD-Q4_K_XL-00004-of-00004.gguf", 12087983520,
     "753bda48b98ba4f1636134a90a967de1b2d3908a236c026e464777342e53510a"},
    {MTP},
    {VISION},
};
static const mr_hub_file ud_iq4_xs_v31[] = {
    {UNSLOTH_V31, "UD-IQ4_XS/Qwen3.8-Flash-Next-UD-IQ4_XS-00001-of-00004.gguf", 10946618,
     "93ff23a08e5cd7501f24fa16f5b415d5807d0175e04edd3ed6a7a41b601a4eef"},
    {UNSLOTH_V31, "UD-IQ4_XS/Qwen3.8-Flash-Next-UD-IQ4_XS-00002-of-00004.gguf", 49604491008,
     "13d5dc8b93d039e4cfade5a9af7037f10c97f7ec4e53f75bd2e9ae34aae54aeb"},
    {UNSLOTH_V31, "UD-IQ4_XS/Qwen3.8-Flash-Next-UD-IQ4_XS-00003-of-00004.gguf", 15256783680,
     "f6b9b5934908a2043732269dd740155d0f921d0763a1dcdd3452246311651f87"},
    {UNSLOTH_V31, "UD-IQ4_XS/Qwen3.8-Flash-Next-UD-IQ4_XS-00004-of-00004.gguf", 28800138432,
     "5de8b5dbf89409acc39468decafd4a4a95b13c29d88a14b0356107897829ec36"},
    {MTP},
    {VISION},
};
static const mr_hub_file ud_q4_k_xl_v31[] = {
    {UNSLOTH_V31, "UD-Q4_K_XL/Qwen3.8-Flash-Next-UD-Q4_K_XL-00001-of-00004.gguf", 10946618,
     "acc44040f74d0e55fb89c3967056cce5dbda1bcc52e909c3ba6fc72b5e9c0858"},
    {UNSLOTH_V31, "UD-Q4_K_XL/Qwen3.8-Flash-Next-UD-Q4_K_XL-00002-of-00004.gguf", 49720539552,
     "45792ae869072d8229384c51c7c73dd959e191505252b41dd71852d9746f5ce4"},
    {UNSLOTH_V31, "UD-Q4_K_XL/Qwen3.8-Flash-Next-UD-Q4_K_XL-00003-of-00004.gguf", 32803030176,
     "8c76e79d444b16a663d9c8db54e585ed3b1da13eebd2619c37b0c355da803c82"},
    {UNSLOTH_V31, "UD-Q4_K_XL/Qwen3.8-Flash-Next-UD-Q4_K_XL-00004-of-00004.gguf", 28800138432,
     "5de8b5dbf89409acc39468decafd4a4a95b13c29d88a14b0356107897829ec36"},
    {MTP},
    {VISION},
};
/* These files include the MTP layer. Their dense weights are Q8_0 and F32, and the rest is counted as
 * experts. */
static const mr_hub_file qwen36_q4[] = {
    {QWEN36, "Qwen3.6-35B-A3B-UD-Q4_K_XL.gguf", 22853663008,
     "55983c5a75a1ab969824077b3bb3de4146e82a9234072b48ad4e8f92ad3fe9f1"},
    {QWEN36_VISION},
};
static const mr_hub_file qwen36_q6[] = {
    {QWEN36, "Qwen3.6-35B-A3B-UD-Q6_K_XL.gguf", 32611711264,
     "35fce994cd36104a7dc1bd8a4bdf13778145664c00fdef6773aebc9246e5019c"},
    {QWEN36_VISION},
};
static const mr_hub_file qwen36_q8[] = {
    {QWEN36, "Qwen3.6-35B-A3B-Q8_0.gguf", 37801097504,
     "c1283d8b80c3e38b2735ddbc9766d3b3126f44d6c484be419d4e101d09a76131"},
    {QWEN36_VISION},
};

#define MB UINT64_C(1000000)
#define FILES(array) array, MR_COUNT(array)
#define NEVER MR_RECOMMEND_NEVER
#define ANYWHERE MR_RECOMMEND_ANYWHERE
#define IN_VRAM MR_RECOMMEND_IN_VRAM /* users report the quality of iq3_s, at two thirds of its speed */

static const mr_release releases[] = {
    {"q2_0", "2-bit experts; the smallest in full", QWEN_LICENCE, 33973862400, 3650 * MB, ANYWHERE,
     FILES(q2_0)},
    {"iq2_xs", "2-bit experts, with codebooks", QWEN_LICENCE, 35454976000, 3770 * MB, ANYWHERE,
     FILES(iq2_xs)},
    {"iq3_xxs", "2- and 3-bit experts", QWEN_LICENCE, 42912972800, 4130 * MB, ANYWHERE, FILES(iq3_xxs)},
    {"iq3_s", "3-bit experts", QWEN_LICENCE, 50292326400, 4530 * MB, ANYWHERE, FILES(iq3_s)},
    {"coder-iq1_m", "for code: half of iq3_s's experts", QWEN_LICENCE, 25146163200, 4460 * MB, ANYWHERE,
     FILES(coder_iq1_m)},
    {"swift-q2_0", "the Swift 1.5 fine-tune, as q2_0", SWIFT_LICENCE, 33973862400, 3780 * MB, NEVER,
     FILES(swift_q2_0)},
    {"swift-iq2_xs", "the Swift 1.5 fine-tune, as iq2_xs", SWIFT_LICENCE, 35454976000, 3900 * MB, NEVER,
     FILES(swift_iq2_xs)},
    {"swift-iq3_xxs", "the Swift 1.5 fine-tune, as iq3_xxs", SWIFT_LICENCE, 42912972800, 4250 * MB, NEVER,
     FILES(swift_iq3_xxs)},
    {"swift-iq3_s", "the Swift 1.5 fine-tune, as iq3_s", SWIFT_LICENCE, 50292326400, 4650 * MB, NEVER,
     FILES(swift_iq3_s)},
    {"ud-iq4_xs", "3- and 4-bit experts, by Unsloth", QWEN_LICENCE, 59519795200, 5360 * MB, IN_VRAM,
     FILES(ud_iq4_xs)},
    {"ud-q4_k_xl", "4- and 5-bit experts, by Unsloth", QWEN_LICENCE, 77017907200, 5520 * MB, IN_VRAM,
     FILES(ud_q4_k_xl)},
    {"ud-iq4_xs-v31", "Unsloth's later ud-iq4_xs", QWEN_LICENCE, 60400000000, 4470 * MB, NEVER,
     FILES(ud_iq4_xs_v31)},
    {"ud-q4_k_xl-v31", "ud-q4_k_xl in Unsloth's later shards", QWEN_LICENCE, 77017907200, 5520 * MB, NEVER,
     FILES(ud_q4_k_xl_v31)},
    {"qwen3.6-35b-a3b-ud-q4_k_xl", "a smaller model, for smaller PCs", "Apache-2.0", 20130 * MB, 2720 * MB,
     ANYWHERE, FILES(qwen36_q4)},
    {"qwen3.6-35b-a3b-ud-q6_k_xl", "the same in 6 and 8 bits", "Apache-2.0", 29890 * MB, 2720 * MB, NEVER,
     FILES(qwen36_q6)},
    {"qwen3.6-35b-a3b-q8_0", "the same in 8 bits", "Apache-2.0", 35080 * MB, 2720 * MB, NEVER,
     FILES(qwen36_q8)},
};

mr_catalog mr_catalog_builtin(void) {
    return (mr_catalog){.releases = releases, .count = MR_COUNT(releases)};
}
