/* Where HTTPS finds the certificates that the system trusts. */
#ifndef MR_HUB_CERTIFICATES_H
#define MR_HUB_CERTIFICATES_H

/* The path of a CA bundle, or NULL to leave the choice to libcurl. */
const char *mr_system_certificates(void);

#endif
