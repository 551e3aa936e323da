/* The images in a request. Only inline data is read: the server fetches nothing. */
#include "base/base64.h"
#include "base/numbers.h"
#include "chat/token_memo.h"
#include "server/api/query.h"

/* Of all images together, which bounds the time that a small body can cost. */
#define MAX_MEGAPIXELS 2000
#define SEND_INLINE "send the image itself, in base64"

enum { MAX_PICTURES = 256 };

#define refuse(error, ...) mr_fail(error, MORAINE_ERROR_ARGUMENT, __VA_ARGS__)

static mr_text member_text(json_object *object, const char *key) {
    return mr_json_text(json_object_object_get(object, key));
}

/* OpenAI's `image_url`, which is a URL or has one; Anthropic's `source`; or the `data` of a tool's own
 * format. */
static mr_text find_content(json_object *part) {
    json_object *address = json_object_object_get(part, "image_url"),
                *source = json_object_object_get(part, "source");
    const mr_text places[] = {mr_json_text(address), member_text(address, "url"), member_text(source, "data"),
                              member_text(source, "url"), member_text(part, "data")};
    for (size_t i = 0; i < MR_COUNT(places); i++)
        if (places[i].length)
            return places[i];
    return (mr_text){0};
}

/* The bytes decide the format, since clients often name the wrong one. */
static moraine_status read_bytes(mr_text content, mr_buffer *bytes, moraine_error *error) {
    if (!content.length)
        return refuse(error, "it has no data, and this server stores no files: " SEND_INLINE);
    const char *comma = memchr(content.data, ',', content.length);
    if (comma && mr_text_starts(content, mr_text_of("data:")))
        content = mr_text_skip(content, (size_t)(comma + 1 - content.data));
    else if (memchr(content.data, ':', content.length))
        return refuse(error, "it is a URL, and this server fetches nothing: " SEND_INLINE);
    const bool decoded = mr_base64_decode(content, bytes);
    if (bytes->failed)
        return mr_fail_memory(error, "an image");
    return decoded ? MORAINE_OK : refuse(error, "its data is not base64: " SEND_INLINE);
}

static moraine_status open_picture(const mr_query *query, json_object *part, moraine_picture **picture,
                                   moraine_error *error) {
    if (!moraine_model_describe(query->defaults->model)->vision_path)
        return refuse(error, "this server reads only text, as it was started with --vision off or without an "
                             "mmproj file that it could load");
    mr_buffer bytes = {0};
    moraine_status status = read_bytes(find_content(part), &bytes, error);
    uint64_t scope;
    const bool cached = mr_token_memo_scope(&query->chat, &scope);
    if (status == MORAINE_OK)
        status = moraine_picture_open_scoped(query->defaults->model, bytes.data, bytes.length,
                                             cached ? &scope : NULL, picture, error);
    mr_buffer_free(&bytes);
    return status;
}

static void attach(mr_query *query, const mr_field *part, moraine_picture *picture,
                   mr_pending_message *pending) {
    const moraine_picture_info *info = moraine_picture_describe(picture);
    query->megapixels += 1e-6 * info->width * info->height;
    if (query->megapixels > MAX_MEGAPIXELS)
        mr_field_refuse(part, "brings the request's images to over %d megapixels: scale them down",
                        MAX_MEGAPIXELS);
    mr_list_add(&pending->pictures, &(mr_attachment){pending->content.length, picture},
                sizeof(mr_attachment));
    if (pending->pictures.failed)
        moraine_picture_free(picture);
}

static void note_omission(mr_pending_message *pending, const char *cause) {
    mr_join(&pending->content, "\n", mr_text_of("[An image was left out here: "));
    mr_buffer_add(&pending->content, cause);
    mr_buffer_add(&pending->content, ".]");
}

void mr_read_picture(mr_query *query, const mr_field *part, mr_pending_message *pending) {
    const bool has_place = pending->role == MR_ROLE_USER || pending->role == MR_ROLE_TOOL;
    if (!has_place && pending->settled) {
        note_omission(pending, "only a user's message or a tool's result may have one");
        return;
    }
    if (!has_place)
        mr_field_refuse(part,
                        "is an image, which only a user's message or a tool's result may have: move it");
    if (moraine_model_describe(query->defaults->model)->vision_path && ++query->picture_count > MAX_PICTURES)
        mr_field_refuse(part, "is one image too many, as a request takes %d: leave out the oldest",
                        MAX_PICTURES);
    if (part->http_error->status)
        return;
    moraine_picture *picture = NULL;
    moraine_error error;
    const moraine_status status = open_picture(query, part->value, &picture, &error);
    if (status == MORAINE_OK) {
        attach(query, part, picture, pending);
    } else if (status == MORAINE_ERROR_MEMORY) {
        mr_http_error_check(part->http_error, status, &error);
    } else if (pending->settled) {
        note_omission(pending, error.message);
    } else {
        mr_field_refuse(part, "is an image that cannot be used: %s", error.message);
    }
}
