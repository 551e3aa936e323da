/* The parts of `moraine doctor`. */
#ifndef MR_CLI_COMMANDS_DOCTOR_H
#define MR_CLI_COMMANDS_DOCTOR_H

#include "cli/options/options.h"

/* What a calibration ran. */
typedef struct mr_calibration {
    uint64_t tokens, drafts, drafts_accepted;
    double seconds;
    double first_rate, last_rate; /* decode tokens/s of the same prompt, at the start and at the end */
} mr_calibration;

/* calibrate.c. Runs the model until its self-tuning has settled, which the engine then saves. */
moraine_status mr_calibrate(const moraine_model *model, const mr_settings *settings, mr_calibration *result,
                            moraine_error *error);

/* doctor_report.c. `calibration` may be NULL. */
void mr_doctor_report_print(const moraine_machine *machine, const mr_calibration *calibration);
moraine_status mr_doctor_report_print_json(const moraine_machine *machine, const mr_calibration *calibration,
                                           moraine_error *error);

#endif
