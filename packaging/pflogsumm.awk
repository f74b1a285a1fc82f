# Rewrites a mail log so that pflogsumm counts IDMX mail once, like any other:
#
#   awk -f pflogsumm.awk /var/log/mail.log | pflogsumm

function queue_id() {
    match($0, /\]: [0-9A-Za-z]+: /)
    return substr($0, RSTART + 3, RLENGTH - 5)
}

# Mail that falls back, and a success report, pass through the queue a second time.
/\/idmx-fallback\/smtpd\[/ { next }
/\[idmx\/[^ ]*, .* status=sent \(250 2\.0\.0 (handed to SMTP as|report on mail) / { next }

# pflogsumm knows only a few names for an smtpd.
{ sub(/\/idmx-in[^ \/]*\/smtpd\[/, "/smtpd[") }

# The milter delivers before Postfix logs the size, which pflogsumm must have read by then.
/ postfix-idmx\/milter\[[0-9]+\]: [0-9A-Za-z]+: to=<.* status=sent / {
    sub(/ postfix-idmx\/milter\[/, " postfix/idmx[")
    id = queue_id()
    if (id in sized) print; else waiting[id] = waiting[id] $0 "\n"
    next
}

{ print }

/\/cleanup\[[0-9]+\]: [0-9A-Za-z]+: message-id=/ { delete sized[queue_id()] }

/qmgr\[[0-9]+\]: [0-9A-Za-z]+: from=<.*>, size=/ {
    id = queue_id()
    sized[id]
    printf "%s", waiting[id]
    delete waiting[id]
}

END { for (id in waiting) printf "%s", waiting[id] }
