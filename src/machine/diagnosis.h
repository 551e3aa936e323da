/* The problems that `moraine doctor` reports, with their remedies. A pure function of a moraine_machine. */
#ifndef MR_MACHINE_DIAGNOSIS_H
#define MR_MACHINE_DIAGNOSIS_H

#include "moraine.h"

/* The problem's message lasts only for the call. */
typedef void mr_problem_callback(void *user, const moraine_problem *problem);

void mr_diagnose(const moraine_machine *machine, mr_problem_callback *on_problem, void *user);

#endif
