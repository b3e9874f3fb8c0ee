package shm

import (
	"errors"
	"fmt"
	"os/user"
	"strconv"
	"strings"
)

// These say why two processes of one host do not share memory.
var (
	ErrOtherNetwork = errors.New("the peer is in another network namespace")
	ErrOtherUser    = errors.New("the peer runs as another user")
)

// A Policy says where a process meets others, and whom it shares memory with.
type Policy struct {
	// Folder holds sockets for processes in other network namespaces. Empty is none.
	Folder string
	Users  Users
}

// Users are those, besides our own, that we share memory with.
type Users struct {
	Any bool
	IDs []uint32
}

// ParseUsers reads "any", or a list of user ids and names that commas or spaces separate.
func ParseUsers(text string) (users Users, err error) {
	for word := range strings.FieldsFuncSeq(text, func(r rune) bool { return strings.ContainsRune(", \t\n", r) }) {
		if strings.EqualFold(word, "any") {
			users.Any = true
			continue
		}
		id, err := strconv.ParseUint(word, 10, 32)
		if err != nil {
			var named *user.User
			if named, err = user.Lookup(word); err == nil {
				id, err = strconv.ParseUint(named.Uid, 10, 32)
			}
		}
		if err != nil {
			return Users{}, fmt.Errorf("invalid user %q: use ids or names that this system knows, as in \"1337, root\", or \"any\"", word)
		}
		users.IDs = append(users.IDs, uint32(id))
	}
	return users, nil
}
