/* The web page: the files of web/, built into the program. */
#ifndef MR_SERVER_WEB_PAGE_H
#define MR_SERVER_WEB_PAGE_H

#include "base/text.h"

typedef struct mr_web_file {
    const char *content_type;
    mr_text body; /* lasts as long as the program */
} mr_web_file;

/* Finds the file for the path of a URL, such as "/" or "/main.js". No file on disk is ever opened. */
bool mr_web_file_find(mr_text path, mr_web_file *file);

#endif
