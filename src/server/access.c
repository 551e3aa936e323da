/* The checks of the API key, Host and Origin. */
#include "server/access.h"

#include "base/sha256.h"
#include "base/socket.h"

#include <stdio.h>
#include <strings.h>

static bool same_name(mr_text a, mr_text b) {
    return a.length == b.length && (!a.length || !strncasecmp(a.data, b.data, a.length));
}

/* Moves `*list`, which may be NULL, past its next item. Empty at the end. */
static mr_text next_item(const char **list) {
    if (!*list)
        return (mr_text){0};
    *list += strspn(*list, ", ");
    mr_text item = {*list, strcspn(*list, ", ")};
    *list += item.length;
    item.length -= item.length > 1 && item.data[item.length - 1] == '/';
    return item;
}

static bool is_listed(const char *list, mr_text name) {
    for (mr_text item = next_item(&list); item.length; item = next_item(&list))
        if (mr_text_is(item, "*") || same_name(item, name))
            return true;
    return false;
}

moraine_status mr_access_check_setup(const mr_server_setup *setup, bool loopback, moraine_error *error) {
    for (const char *c = setup->api_key; c && (*c || c == setup->api_key); c++)
        if (*c <= ' ' || *c > '~')
            return mr_fail(error, MORAINE_ERROR_ARGUMENT,
                           "the API key must be one or more printable ASCII characters, without spaces");
    bool guarded = setup->api_key || setup->open_to_all;
    if (!loopback && !guarded)
        return mr_fail(
            error, MORAINE_ERROR_ARGUMENT,
            "other machines can reach %s: set --api-key, or --no-api-key to let anyone use the server",
            setup->host);
    const char *list = setup->cors_origins;
    for (mr_text item = next_item(&list); item.length; item = next_item(&list)) {
        const char *colon = mr_text_find(item, "://");
        if (mr_text_is(item, "*") && !guarded)
            return mr_fail(
                error, MORAINE_ERROR_ARGUMENT,
                "--cors-origins '*' lets every web page use the server: set --api-key or --no-api-key");
        if (!mr_text_is(item, "*") &&
            (!colon || memchr(colon + 3, '/', item.length - (size_t)(colon + 3 - item.data))))
            return mr_fail(error, MORAINE_ERROR_ARGUMENT,
                           "--cors-origins takes origins such as https://example.org:3000, not '%.*s'",
                           (int)item.length, item.data);
    }
    return MORAINE_OK;
}

bool mr_access_shares_with(const mr_server_setup *setup, const char *origin) {
    return origin && is_listed(setup->cors_origins, mr_text_of(origin));
}

/* An address is always fine: only a name can be made to point here by someone else. */
static bool is_own_host(const mr_server_setup *setup, const char *host) {
    bool bracketed = host[0] == '[';
    mr_text name = {host + bracketed, strcspn(host + bracketed, bracketed ? "]" : ":")};
    char string[48]; /* more than any address takes */
    mr_socket_address address;
    snprintf(string, sizeof string, "%.*s", (int)name.length, name.data);
    return mr_address_parse(string, bracketed, &address) ||
           is_listed("localhost,host.docker.internal,host.containers.internal", name) ||
           same_name(name, mr_text_of(setup->host)) || is_listed(setup->allowed_hosts, name) ||
           is_listed(setup->allowed_hosts, mr_text_of(host));
}

static bool is_own_origin(const mr_caller *caller) {
    const char *colon = strstr(caller->origin, "://");
    return colon && caller->host && !strcasecmp(colon + 3, caller->host);
}

/* Digests are compared, so that the time tells neither the key's length nor any of its characters. */
static bool is_key(mr_text key, const char *offered) {
    uint8_t ours[MR_SHA256_BYTES], theirs[MR_SHA256_BYTES];
    if (!offered || !mr_sha256_of(key.data, key.length, ours) ||
        !mr_sha256_of(offered, strlen(offered), theirs))
        return false;
    volatile uint8_t difference = 0;
    for (size_t i = 0; i < sizeof ours; i++)
        difference |= ours[i] ^ theirs[i];
    return !difference;
}

static bool is_among_keys(const mr_server_setup *setup, const char *offered) {
    bool found = false;
    for (const char *rest = setup->api_key; *rest;) {
        const mr_text key = {rest, strcspn(rest, setup->api_key_is_list ? "," : "")};
        found |= key.length && is_key(key, offered);
        rest += key.length + (rest[key.length] == ',');
    }
    return found;
}

static const char *bearer(const char *authorization) {
    const size_t skipped = strlen("Bearer ");
    if (!authorization || strncasecmp(authorization, "Bearer ", skipped) != 0)
        return NULL;
    return authorization + skipped + strspn(authorization + skipped, " ");
}

void mr_access_check(const mr_server_setup *setup, const mr_caller *caller, bool needs_key,
                     mr_http_error *http_error) {
    if (setup->api_key) {
        if (needs_key && !is_among_keys(setup, bearer(caller->authorization)) &&
            !is_among_keys(setup, caller->api_key))
            mr_http_error_set(http_error, 401, "invalid_api_key",
                              "the API key is missing or wrong: send it as `Authorization: Bearer KEY` or "
                              "`x-api-key: KEY`");
    } else if (caller->host && !is_own_host(setup, caller->host)) {
        mr_http_error_set(
            http_error, 403, "unknown_host",
            "the server does not know itself as %.200s: add that to --allowed-hosts, or set --api-key",
            caller->host);
    } else if (caller->origin && !is_own_origin(caller) && !mr_access_shares_with(setup, caller->origin)) {
        mr_http_error_set(http_error, 403, "foreign_origin",
                          "pages of %.200s may not use the server: add that to --cors-origins",
                          caller->origin);
    }
}

void mr_access_check_control(const mr_server_setup *setup, const mr_caller *caller,
                             mr_http_error *http_error) {
    if (!setup->api_key && caller->origin && !is_own_origin(caller))
        mr_http_error_set(
            http_error, 403, "foreign_origin",
            "pages of %.200s may not load, unload or stop the server, unless it has an --api-key",
            caller->origin);
}
