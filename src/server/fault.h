/* Why a request is not answered, and the two shapes in which clients expect to hear it. */
#ifndef MR_SERVER_FAULT_H
#define MR_SERVER_FAULT_H

#include "base/text.h"

/* Start from all zeros. The first cause sticks, so a reader of many fields checks once, at the end. */
typedef struct mr_fault {
    unsigned status;  /* of HTTP; 0 while all is well */
    const char *code; /* for programs; may be NULL */
    char field[128];  /* may be empty */
    char message[sizeof(moraine_error) + 256];
} mr_fault;

void mr_fault_set(mr_fault *fault, unsigned status, const char *code, const char *format, ...)
    __attribute__((format(printf, 4, 5)));
void mr_fault_memory(mr_fault *fault);
void mr_fault_hang_up(mr_fault *fault);
/* Records a failure of the library, if `status` is one. Returns whether all is still well. */
bool mr_fault_check(mr_fault *fault, moraine_status status, const moraine_error *error);

void mr_fault_put_openai(const mr_fault *fault, mr_buffer *out);
void mr_fault_put_anthropic(const mr_fault *fault, mr_buffer *out);

#endif
