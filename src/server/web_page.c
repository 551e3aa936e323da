/* The web page's files, embedded by the assembler. */
#include "server/web_page.h"

#include "base/numbers.h"

/* Defines MR_PAGE_FILES(X), which calls X(symbol, path, content type) for each file; see cmake/web.cmake. */
#include "page_files.h"

#define EMBED(symbol, path, type)                                                                            \
    __asm__(".pushsection .rodata\n" #symbol ":\n"                                                           \
            ".incbin \"" MR_SOURCE_DIR "/web" path "\"\n" #symbol "_end:\n"                                  \
            ".popsection\n");                                                                                \
    __attribute__((visibility("hidden"))) extern const char(symbol)[], symbol##_end[];
MR_PAGE_FILES(EMBED)

#define ROW(symbol, path, type) {path, type, symbol, symbol##_end},
static const struct { const char *path, *content_type, *start, *end; } files[] = {MR_PAGE_FILES(ROW)};

bool mr_web_file_find(mr_text path, mr_web_file *file) {
    if (!path.length || mr_text_is(path, "/"))
        path = mr_text_of("/index.html");
    for (size_t i = 0; i < MR_COUNT(files); i++) {
        if (mr_text_is(path, files[i].path)) {
            *file = (mr_web_file){files[i].content_type,
                                  {files[i].start, (uintptr_t)files[i].end - (uintptr_t)files[i].start}};
            return true;
        }
    }
    return false;
}
