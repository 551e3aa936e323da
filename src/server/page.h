/* The web page: the files of web/, built into the program. */
#ifndef MR_SERVER_PAGE_H
#define MR_SERVER_PAGE_H

#include "base/text.h"

typedef struct mr_page_file {
    const char *content_type;
    mr_text body; /* lasts as long as the program */
} mr_page_file;

/* Finds the file for the path of a URL, such as "/" or "/main.js". No file on disk is ever opened. */
bool mr_page_find(mr_text path, mr_page_file *file);

#endif
