/* One thread drives all connections. Each requests the rest of the first piece that no other is fetching, so
 * the file fills roughly in order and hashing can follow close behind. Retries back off exponentially. */
#include "hub/download.h"

#include "base/callbacks.h"
#include "base/numbers.h"
#include "base/os.h"
#include "hub/request.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define SAVE_SECONDS 2.0

enum { POLL_MILLISECONDS = 100 };

typedef struct download download;

typedef struct transfer {
    download *download;
    mr_request request; /* its handle is NULL while the slot is free */
    size_t piece;
    uint64_t round;
    uint64_t at;    /* in the file, of the next byte that comes */
    bool accepted;  /* the body is the file's bytes from `at` on */
    bool whole;     /* and it is the whole file, whatever was asked for */
    bool redundant; /* another transfer brings the whole file */
} transfer;

struct download {
    const mr_hub_source *source;
    mr_partial *partial;
    const moraine_options *callbacks;
    const char *name;
    mr_url url;
    CURLM *multi;
    transfer transfers[MR_MAX_HUB_CONNECTIONS];
    uint32_t connections;
    bool answered, ranges_ignored;
    uint64_t round;    /* transfers that fail together count as one failure */
    uint32_t failures; /* since a new byte came */
    double resume_at;
    moraine_error fatal; /* an error that no retry would fix */
};

static bool brings_whole_file(const download *d) {
    for (const transfer *t = d->transfers; t < d->transfers + MR_MAX_HUB_CONNECTIONS; t++)
        if (t->request.handle && t->whole)
            return true;
    return false;
}

/* ---- Responses ---- */

static moraine_status wrong_size(download *d) {
    return mr_fail(&d->fatal, MORAINE_ERROR_FORMAT,
                   "the hub's %s does not have the catalog's %" PRIu64
                   " bytes: a mirror, a proxy or a login page may be in the way",
                   d->name, d->partial->file->size);
}

/* Content-Range is "bytes FIRST-LAST/SIZE". */
static moraine_status accept_range(transfer *t) {
    download *d = t->download;
    const char *first = strpbrk(t->request.headers.content_range, "0123456789"),
               *size = strchr(t->request.headers.content_range, '/');
    if (!first || !size || strtoull(first, NULL, 10) != t->at)
        return mr_fail(&d->fatal, MORAINE_ERROR_FORMAT,
                       "the hub sent another part of %s than was asked for: try without the mirror or proxy",
                       d->name);
    return size[1] == '*' || strtoull(size + 1, NULL, 10) == d->partial->file->size ? MORAINE_OK
                                                                                    : wrong_size(d);
}

static moraine_status accept_whole(transfer *t) {
    download *d = t->download;
    curl_off_t length = -1;
    curl_easy_getinfo(t->request.handle, CURLINFO_CONTENT_LENGTH_DOWNLOAD_T, &length);
    if (length >= 0 && (uint64_t)length != d->partial->file->size)
        return wrong_size(d);
    if (!d->ranges_ignored && d->partial->pieces > 1)
        mr_notice(d->callbacks, "the hub ignores ranges, so %s comes from its start, on one connection",
                  d->name);
    d->ranges_ignored = true;
    d->connections = 1;
    t->redundant = brings_whole_file(d);
    t->whole = !t->redundant;
    t->at = 0;
    return MORAINE_OK;
}

/* Returning 0 ends the transfer. */
static size_t on_body(char *bytes, size_t unit, size_t count, void *user) {
    transfer *t = user;
    download *d = t->download;
    size_t length = unit * count;
    if (!t->accepted) {
        long status = mr_request_status(&t->request);
        if (status != 200 && status != 206)
            return 0;
        t->accepted = (status == 200 ? accept_whole(t) : accept_range(t)) == MORAINE_OK && !t->redundant;
    }
    if (t->accepted && length > d->partial->file->size - t->at)
        wrong_size(d);
    uint64_t before = d->partial->received;
    if (!t->accepted || d->fatal.status || mr_partial_write(d->partial, t->at, bytes, length, &d->fatal))
        return 0;
    t->at += length;
    if (d->partial->received > before)
        d->failures = 0;
    return length;
}

/* ---- Requests ---- */

static moraine_status begin(download *d, transfer *t, size_t piece) {
    *t = (transfer){.download = d,
                    .request = {.handle = curl_easy_init()},
                    .piece = piece,
                    .round = d->round,
                    .at = d->partial->reached[piece]};
    if (!t->request.handle)
        return mr_fail_memory(&d->fatal, "a connection");
    char range[48];
    snprintf(range, sizeof range, "%" PRIu64 "-%" PRIu64, t->at, mr_partial_piece_end(d->partial, piece) - 1);
    mr_request_configure(&t->request, d->source, d->url.text, range);
    curl_easy_setopt(t->request.handle, CURLOPT_WRITEFUNCTION, on_body);
    curl_easy_setopt(t->request.handle, CURLOPT_WRITEDATA, t);
    curl_easy_setopt(t->request.handle, CURLOPT_PRIVATE, t);
    return curl_multi_add_handle(d->multi, t->request.handle) ? mr_fail_memory(&d->fatal, "a connection")
                                                              : MORAINE_OK;
}

static void end(download *d, transfer *t) {
    curl_multi_remove_handle(d->multi, t->request.handle);
    curl_easy_cleanup(t->request.handle);
    t->request.handle = NULL;
}

static bool is_wanted(const download *d, size_t piece) {
    for (const transfer *t = d->transfers; t < d->transfers + MR_MAX_HUB_CONNECTIONS; t++)
        if (t->request.handle && t->piece == piece)
            return false;
    return d->partial->reached[piece] < mr_partial_piece_end(d->partial, piece);
}

static moraine_status begin_transfers(download *d) {
    if (mr_seconds() < d->resume_at || brings_whole_file(d))
        return MORAINE_OK;
    size_t piece = d->partial->checksum.done / d->partial->piece_bytes;
    for (transfer *t = d->transfers; t < d->transfers + d->connections; t++) {
        if (t->request.handle)
            continue;
        while (piece < d->partial->pieces && !is_wanted(d, piece))
            piece++;
        if (piece < d->partial->pieces)
            MR_TRY(begin(d, t, piece));
    }
    return MORAINE_OK;
}

/* ---- Failures ---- */

static moraine_status refused(download *d, const transfer *t) {
    const mr_hub_file *file = d->partial->file;
    if (mr_request_status(&t->request) == 416)
        return wrong_size(d);
    const mr_path what = mr_path_of("%s of %s at %.12s", file->path, file->repository, file->revision);
    return mr_request_refusal(&t->request, d->source, what.text, &d->fatal);
}

static moraine_status back_off(download *d, const transfer *t, CURLcode result) {
    const mr_retry retry = mr_request_retry(&t->request, d->source, result, d->failures, d->answered);
    const bool first = t->round == d->round;
    if (!first && !retry.asked)
        return MORAINE_OK;
    if (first && retry.give_up)
        return mr_fail(&d->fatal, MORAINE_ERROR_IO,
                       "cannot download %s: %s; %s, then pull again, which continues from here", d->name,
                       retry.reason, retry.remedy);
    const double resume_at = mr_seconds() + retry.pause;
    if (first ? retry.pause >= 1 : resume_at >= d->resume_at + 1)
        mr_notice(d->callbacks, "%s; trying again in %.0f s", retry.reason, retry.pause);
    d->resume_at = fmax(d->resume_at, resume_at);
    d->round += first;
    d->failures += first;
    if (first && mr_request_status(&t->request) == 429)
        d->connections = MR_MAX(d->connections / 2, 1);
    return MORAINE_OK;
}

static moraine_status handle_result(download *d, const transfer *t, CURLcode result) {
    d->answered |= mr_request_status(&t->request) != 0;
    if (t->redundant || d->partial->received == d->partial->file->size)
        return MORAINE_OK;
    if (t->accepted && result == CURLE_OK && !t->whole) {
        d->connections +=
            !d->ranges_ignored && d->connections < d->source->connections; /* back after a 429 */
        return MORAINE_OK; /* if the range was cut short, the rest is asked for like any other */
    }
    return mr_request_is_refused(&t->request, result) ? refused(d, t) : back_off(d, t, result);
}

/* ---- The loop ---- */

static moraine_status drive_transfers(download *d) {
    int count;
    CURLMcode problem = curl_multi_perform(d->multi, &count);
    if (problem)
        return mr_fail(&d->fatal, MORAINE_ERROR_IO, "cannot download %s: %s", d->name,
                       curl_multi_strerror(problem));
    MR_TRY(d->fatal.status);
    for (const CURLMsg *message; (message = curl_multi_info_read(d->multi, &count));) {
        char *user;
        curl_easy_getinfo(message->easy_handle, CURLINFO_PRIVATE, &user);
        MR_TRY(handle_result(d, (transfer *)user, message->data.result));
        end(d, (transfer *)user);
    }
    return MORAINE_OK;
}

static moraine_status fetch(download *d) {
    mr_partial *partial = d->partial;
    const uint64_t size = partial->file->size;
    double saved_at = mr_seconds();
    MR_TRY(begin_transfers(d));
    while (partial->checksum.done < size) {
        bool more_to_hash;
        MR_TRY(partial->received < size
                   ? mr_progress(d->callbacks, "Downloading", partial->received, size, &d->fatal)
                   : mr_progress(d->callbacks, "Checking", partial->checksum.done, size, &d->fatal));
        MR_TRY(drive_transfers(d));
        MR_TRY(begin_transfers(d));
        MR_TRY(mr_partial_hash(partial, &more_to_hash, &d->fatal));
        if (mr_seconds() - saved_at >= SAVE_SECONDS) {
            MR_TRY(mr_partial_save(partial, &d->fatal));
            saved_at = mr_seconds();
        }
        if (!more_to_hash && partial->received < size)
            curl_multi_poll(d->multi, NULL, 0, POLL_MILLISECONDS, NULL);
    }
    return MORAINE_OK;
}

moraine_status mr_download(const mr_hub_source *source, mr_partial *partial, const moraine_options *callbacks,
                           moraine_error *error) {
    const mr_hub_file *file = partial->file;
    download d = {.source = source,
                  .partial = partial,
                  .callbacks = callbacks,
                  .name = mr_path_name(file->path),
                  .url = mr_hub_file_url(source, file),
                  .connections = source->connections};
    if (curl_global_init(CURL_GLOBAL_DEFAULT) != CURLE_OK)
        return mr_fail(error, MORAINE_ERROR_IO, "libcurl cannot start");
    d.multi = curl_multi_init();
    /* Streams that share a connection would also share its limit. */
    curl_multi_setopt(d.multi, CURLMOPT_PIPELINING, CURLPIPE_NOTHING);
    moraine_status status = d.multi ? fetch(&d) : mr_fail_memory(&d.fatal, "a download");
    for (transfer *t = d.transfers; t < d.transfers + MR_MAX_HUB_CONNECTIONS; t++)
        if (t->request.handle)
            end(&d, t);
    curl_multi_cleanup(d.multi);
    curl_global_cleanup();
    if (status == MORAINE_OK)
        return mr_partial_finish(partial, error);
    mr_partial_save(partial, NULL);
    return mr_fail(error, status, "%s", d.fatal.message);
}
