/* The special tokens of the chat template (ChatML), as they are spelt. */
#ifndef MR_CHAT_MARKERS_H
#define MR_CHAT_MARKERS_H

#define MR_TURN_START "<|im_start|>"
#define MR_TURN_END "<|im_end|>"
#define MR_TEXT_END "<|endoftext|>"
#define MR_THINK_START "<think>"
#define MR_THINK_END "</think>"
#define MR_CALL_START "<tool_call>"
#define MR_CALL_END "</tool_call>"
#define MR_RESULT_START "<tool_response>"
#define MR_RESULT_END "</tool_response>"
#define MR_PICTURE "<|vision_start|><|image_pad|><|vision_end|>"

#define MR_THINK_CLOSING "\n" MR_THINK_END "\n\n"

#endif
