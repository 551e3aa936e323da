/* On Windows, libcurl uses the system's certificate store. */
#include "hub/certificates.h"

#include <stddef.h>

const char *mr_system_certificates(void) {
    return NULL;
}
