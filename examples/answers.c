/* Asks the model several questions at once, and prints the answers.
 *
 *   answers MODEL QUESTION...     MODEL is a GGUF file, a folder, or "test" for the built-in model
 */
#include <moraine.h>

#include <stdio.h>
#include <string.h>

enum { MOST_QUESTIONS = 16, LONGEST_ANSWER = 256 };

typedef struct question {
    moraine_job *job;
    moraine_token answer[LONGEST_ANSWER];
    size_t count;
} question;

static bool keep_token(void *user, moraine_token token) {
    question *q = user;
    q->answer[q->count++] = token;
    return true;
}

static moraine_status ask(const moraine_model *model, moraine_engine *engine, const char *text, question *q,
                          moraine_error *error) {
    const char *parts[] = {"<|im_start|>user\n", text,
                           "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"};
    moraine_tokens prompt = {0};
    moraine_status status = MORAINE_OK;
    for (size_t i = 0; i < 3 && status == MORAINE_OK; i++) /* the user's text cannot spell control tokens */
        status = moraine_tokenize(model, parts[i], strlen(parts[i]), parts[i] != text, &prompt, error);

    moraine_request request = MORAINE_REQUEST_INIT;
    request.prompt = prompt.ids;
    request.prompt_count = prompt.count;
    request.max_new = LONGEST_ANSWER;
    request.user = q;
    request.on_token = keep_token;
    if (status == MORAINE_OK)
        status = moraine_job_start(engine, &request, &q->job, error);
    moraine_tokens_free(&prompt);
    return status;
}

static moraine_status print_answer(const moraine_model *model, const question *q, moraine_error *error) {
    const moraine_result *result = moraine_job_result(q->job);
    for (size_t i = 0; i + (result->finish == MORAINE_FINISH_STOP) < q->count; i++) {
        size_t length;
        const char *text = moraine_token_text(model, q->answer[i], &length);
        fwrite(text, 1, length, stdout);
    }
    putchar('\n');
    *error = result->error;
    return error->status;
}

static moraine_status answer_all(const moraine_model *model, char **texts, int count, moraine_error *error) {
    static question questions[MOST_QUESTIONS];
    moraine_engine *engine = NULL;
    moraine_status status = moraine_engine_open(model, NULL, &engine, error);
    for (int i = 0; i < count && status == MORAINE_OK; i++)
        status = ask(model, engine, texts[i], &questions[i], error);
    while (status == MORAINE_OK && moraine_engine_step(engine))
        continue;
    for (int i = 0; i < count; i++) {
        if (status == MORAINE_OK)
            status = print_answer(model, &questions[i], error);
        moraine_job_free(questions[i].job);
    }
    moraine_engine_close(engine);
    return status;
}

int main(int count, char **arguments) {
    if (count < 3 || count > 2 + MOST_QUESTIONS) {
        fprintf(stderr, "usage: answers MODEL QUESTION...  (up to %d)\n", MOST_QUESTIONS);
        return 2;
    }
    moraine_error error;
    moraine_model *model = NULL;
    moraine_status status =
        moraine_model_open(strcmp(arguments[1], "test") != 0 ? arguments[1] : NULL, &model, &error);
    if (status == MORAINE_OK)
        status = moraine_model_add_draft(model, NULL, &error);
    if (status == MORAINE_OK)
        status = answer_all(model, arguments + 2, count - 2, &error);
    moraine_model_close(model);
    if (status != MORAINE_OK)
        fprintf(stderr, "answers: %s\n", error.message);
    return status != MORAINE_OK;
}
