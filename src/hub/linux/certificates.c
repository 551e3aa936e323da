/* A distribution's libcurl knows its CA bundle. The one that a release links statically does not. */
#include "hub/certificates.h"

#include "base/numbers.h"
#include "base/os_write.h"

#include <curl/curl.h>

const char *mr_system_certificates(void) {
    static const char *const bundles[] = {
        "/etc/ssl/certs/ca-certificates.crt",                /* Debian, Ubuntu, Arch, NixOS */
        "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem", /* Fedora, RHEL */
        "/etc/ssl/ca-bundle.pem",                            /* openSUSE */
    };
    const curl_version_info_data *curl = curl_version_info(CURLVERSION_NOW);
    if (curl->cainfo || curl->capath)
        return NULL;
    for (size_t i = 0; i < MR_COUNT(bundles); i++)
        if (mr_path_exists(bundles[i]))
            return bundles[i];
    return NULL;
}
