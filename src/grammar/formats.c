/* The string formats of JSON Schema, as patterns. Some leave out rare forms, such as leap seconds and quoted
 * mailboxes, but all that they allow is valid. */
#include "base/numbers.h"
#include "grammar/regex.h"

#define BY_FOUR "(0[48]|[2468][048]|[13579][26])"
#define LEAP_DAY "(\\d\\d" BY_FOUR "|" BY_FOUR "00)-02-29"
#define MONTH_AND_DAY "((0[1-9]|1[0-2])-(0[1-9]|1\\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
#define DATE "(?!0000)(\\d{4}-" MONTH_AND_DAY "|" LEAP_DAY ")"
#define CLOCK "([01]\\d|2[0-3]):[0-5]\\d"
#define TIME CLOCK ":[0-5]\\d(\\.\\d{1,9})?(Z|[+-]" CLOCK ")"
#define COUNT "\\d{1,6}"
#define HOURS "T(?=\\d)(" COUNT "H)?(" COUNT "M)?(" COUNT "S)?"
#define DURATION "P(?=.)(" COUNT "W|(" COUNT "Y)?(" COUNT "M)?(" COUNT "D)?(" HOURS ")?)"
#define LABEL "[A-Za-z0-9]+(-[A-Za-z0-9]+)*"
#define ATOM "[A-Za-z0-9_%+'-]+"
#define OCTET "(25[0-5]|2[0-4]\\d|1\\d\\d|[1-9]?\\d)"
#define HEX "[0-9a-fA-F]"
#define GROUP HEX "{1,4}"
#define GROUPS(more) GROUP "(:" GROUP "){" #more "}"
#define UP_TO(more) "(" GROUP "(:" GROUP "){0," #more "})?"
#define SHORTENED(before, after) "|" GROUPS(before) "::" UP_TO(after)
#define IPV6_SHORTENED                                                                                       \
    SHORTENED(0, 5) SHORTENED(1, 4) SHORTENED(2, 3) SHORTENED(3, 2) SHORTENED(4, 1) SHORTENED(5, 0)
#define IPV6 GROUPS(7) "|::" UP_TO(6) "|" GROUPS(6) "::" IPV6_SHORTENED
#define UUID(version, variant) HEX "{8}-" HEX "{4}-" version HEX "{3}-" variant HEX "{3}-" HEX "{12}"
#define URI_CHARACTER "[\\w.~!$&'()*+,;=:@/?-]|%" HEX HEX
#define PORT "(:([1-5]\\d{4}|[1-9]\\d{0,3}))?"
#define HOST "(" LABEL "\\.)*(?=[A-Za-z])" LABEL "|" OCTET "(\\." OCTET "){3}"
#define URI                                                                                                  \
    "((https?|wss?|ftp)://(" HOST ")" PORT "(?=[/?#]|$)|file://(?=/)|(mailto|urn|tel|data):(?=\\w))"         \
    "(" URI_CHARACTER ")*(#(" URI_CHARACTER ")*)?"
#define WHOLE(pattern) "^(" pattern ")$"

const char *mr_format_pattern(mr_text format) {
    static const char *const formats[][2] = {
        {"date", WHOLE(DATE)},
        {"time", WHOLE(TIME)},
        {"date-time", WHOLE(DATE "T" TIME)},
        {"duration", WHOLE(DURATION)},
        {"email", WHOLE(ATOM "(\\." ATOM ")*@(" LABEL "\\.)+[A-Za-z]{2,}")},
        {"hostname", WHOLE("(?=.{1,63}$)" LABEL "(\\." LABEL ")*")},
        {"ipv4", WHOLE(OCTET "(\\." OCTET "){3}")},
        {"ipv6", WHOLE(IPV6)},
        {"uuid", WHOLE(UUID(HEX, HEX))},
        {"uuid4", WHOLE(UUID("4", "[89abAB]"))},
        {"uri", WHOLE(URI)},
    };
    for (size_t i = 0; i < MR_COUNT(formats); i++)
        if (mr_text_is(format, formats[i][0]))
            return formats[i][1];
    return NULL;
}
